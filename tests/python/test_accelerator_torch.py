"""SDPA's CUDA routes and PyTorch's bundled FlashAttention."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerator_support import Case, FlashReference, check, check_exports, libraries, load
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from attnfuzz import Unsupported
from attnfuzz.adapters import torch_sdpa

KERNELS = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cudnn": "CUDNN_ATTENTION"}


def sdpa_adapter(patch, asked):
    """Every route runs on the math kernel, and `asked` collects the kernels that they named."""

    def use_math(kernel):
        asked.add(kernel)
        return sdpa_kernel(SDPBackend.MATH)

    patch.setattr(torch_sdpa, "sdpa_kernel", use_math)
    return torch_sdpa


def varlen_adapter(patch, register):
    """The real `varlen_attn` and dispatcher, with flash-attn's reference as the operator's CPU kernel."""
    reference = FlashReference(libraries(patch))

    def kernel(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None, **options):
        assert (cu_q is None) == (cu_k is None) and not dropout
        assert cu_q is None or (cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k)
        out, lse = reference(
            q,
            k,
            v,
            scale=scale,
            causal=causal,
            window=(options["window_size_left"], options["window_size_right"]),
            cu_q=cu_q,
            cu_k=cu_k,
            ends=options.get("seqused_k"),
            table=options.get("block_table"),
        )
        return out, lse, *(torch.empty(0) for _ in range(3))

    def backward(d_out, q, k, v, out, lse, *rest, grad_logsumexp=None, **options):
        # Autograd is switched off below the dispatcher, and in no other thread.
        def differentiate():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(kernel(*inputs, *rest[:6], False, **options)[0], inputs, d_out)

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(differentiate).result()

    def in_place(out, *inputs, **options):
        result, lse, *_ = kernel(*inputs, **options)
        out.copy_(result)
        return lse

    register("_flash_attention_forward", kernel, "CPU")
    register("_flash_attention_forward_no_dropout_inplace", in_place, "CPU")
    register("_flash_attention_backward", backward, "CPU")
    return load(patch, "torch_varlen")


@pytest.fixture
def varlen(monkeypatch):
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield varlen_adapter(monkeypatch, library.impl)


@pytest.mark.parametrize("name", KERNELS)
def test_sdpa_routes_enable_one_kernel_and_ask_for_the_case_they_were_given(monkeypatch, name):
    asked = set()
    routes = getattr(sdpa_adapter(monkeypatch, asked), name)
    check({key: each for key, each in routes.items() if key != "lse"}, count=12)
    assert asked == {getattr(SDPBackend, KERNELS[name])}


@pytest.mark.parametrize("name", KERNELS)
def test_lse_routes_fit_the_operators_schemas_and_undo_their_padding(name):
    route = getattr(torch_sdpa, name)["lse"]
    for seed in range(4):
        case = Case(route, seed)
        shapes = [(x.shape, x.dtype) for x in case.run(lambda x: x.to("meta"))]
        assert shapes == [(x.shape, x.dtype) for x, _ in case.expected().values()]


@pytest.mark.filterwarnings("ignore")
def test_a_refusal_by_sdpa_is_a_skip_on_cuda_and_a_finding_on_a_cpu(monkeypatch):
    q = torch.zeros(1, 1, 2, 8)
    # The CPU has no efficient kernel, so PyTorch refuses in its own words.
    with pytest.raises(RuntimeError, match=r"No viable backend|No available kernel"):
        torch_sdpa.native(q, q, q, causal=False, kernel="EFFICIENT_ATTENTION")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with pytest.raises(Unsupported, match="declines FLASH_ATTENTION"):
        torch_sdpa.native(q, q, q[..., :4], causal=False, kernel="FLASH_ATTENTION")


def test_varlen_routes_match_flash_attentions_reference(varlen):
    check(varlen.flash)


def test_varlen_routes_export(varlen):
    check_exports(varlen.flash)


def test_varlen_routes_name_the_flash_back_end(varlen):
    named = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.torch_attn._varlen_attn.default:
                named.append((torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.cudnn_sdp_enabled()))
            return function(*args, **kwargs or {})

    with Recording():
        for name in ("varlen", "kv-cache", "paged"):
            Case(varlen.flash[name], seed=0).run()
    assert named == [(True, False)] * 3


@pytest.mark.parametrize(("name", "function"), [("varlen", "varlen_attn"), ("paged", "varlen_attn_out")])
def test_batch_invariance_is_promised_only_with_one_split(monkeypatch, varlen, name, function):
    asked = []
    ask = functools.wraps(getattr(varlen.library, function))(lambda *_, num_splits, **__: asked.append(num_splits))
    monkeypatch.setattr(varlen.library, function, ask)
    Case(varlen.flash[f"{name}-unsplit"], seed=0).run()
    assert asked == [1]
