"""TransformerEngine. Its extension cannot be built here, so signatures and mask builders come from the source."""

import os
import sys
import types
import warnings

import numpy
import pytest
import torch
from accelerator_support import bind, check, check_exports, definitions, libraries, load, masked_attention

KERNELS = ("flash", "fused", "unfused")


class CudaOnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{name: "cpu" if name == "device" else x for name, x in (kwargs or {}).items()})


def adapter(patch, enabled):
    folder = libraries(patch) / "transformer_engine/pytorch/attention/dot_product_attention"
    construct, forward = definitions(
        folder / "dot_product_attention.py", "DotProductAttention.__init__", "DotProductAttention.forward"
    )
    check_window, find_layout, full_mask, padding_mask, alibi = definitions(
        folder / "utils.py",
        "check_set_window_size",
        "get_qkv_layout",
        "get_full_mask",
        "get_padding_mask",
        "get_alibi",
        torch=torch,
        np=numpy,
        warnings=warnings,
        is_in_onnx_export_mode=lambda: False,
    )

    class Layer(torch.nn.Module):
        def __init__(self, **options):
            super().__init__()
            self.options = bind(construct, self, **options)
            learnable = self.options["softmax_type"] == "learnable"
            self.softmax_offset = torch.nn.Parameter(torch.zeros(options["num_attention_heads"])) if learnable else None

        def forward(self, q, k, v, **options):
            enabled.add(tuple(name for name in KERNELS if os.environ[f"NVTE_{name.upper()}_ATTN"] == "1"))
            given, own = bind(forward, self, q, k, v, **options), self.options
            kind, hidden, packed = given["attn_mask_type"], given["attention_mask"], own["qkv_format"] == "thd"
            assert (own["num_attention_heads"], own["num_gqa_groups"]) == (q.shape[-2], k.shape[-2])
            assert find_layout(q, k, v, own["qkv_format"])[0] == "_".join([own["qkv_format"]] * 3)
            # It would change a window that it does not like, with only a warning.
            assert check_window(kind, given["window_size"]) == given["window_size"]
            with CudaOnCpu():
                if packed:
                    starts = given["cu_seqlens_q"], given["cu_seqlens_kv"]
                    longest = given["max_seqlen_q"], given["max_seqlen_kv"]
                    hidden = padding_mask(len(starts[0]) - 1, *starts, *longest, own["attention_type"])
                    rows, keys = (in_use(given, side) for side in ("q", "kv"))
                    tokens, used = len(q), (q[rows], k[keys], v[keys])
                    q, k, v = (unpacked(x, ~mask[:, 0, 0]) for x, mask in zip(used, (*hidden, hidden[1])))
                mask = full_mask(
                    q.shape[1],
                    k.shape[1],
                    kind,
                    hidden,
                    # The builder takes an open right side to be Lq keys wide, which is a fault if there are more.
                    tuple(1 << 20 if side == -1 else side for side in given["window_size"]),
                    own["attention_type"],
                    given["bottom_right_diagonal"],
                )[1]
                bias = given["core_attention_bias"] if given["core_attention_bias_type"] == "post_scale_bias" else None
                if given["core_attention_bias_type"] == "alibi":
                    cache = {"_alibi_slopes_require_update": True, "_alibi_bias_require_update": True}
                    sizes, corner = (q.shape[2], q.shape[1], k.shape[1]), given["bottom_right_diagonal"]
                    bias = alibi(cache, *sizes, alibi_slopes=given["alibi_slopes"], bottom_right_alignment=corner)[1]
            scoring = own["softmax_scale"], given["softcap"], bias, self.softmax_offset
            out = masked_attention(q, k, v, ~mask, *scoring)[0].flatten(2)
            return out.new_zeros(tokens, out.shape[2]).index_put((rows,), out[~hidden[0][:, 0, 0]]) if packed else out

    package = types.ModuleType("transformer_engine")
    package.pytorch = types.SimpleNamespace(DotProductAttention=Layer)
    patch.setitem(sys.modules, "transformer_engine", package)
    patch.setitem(sys.modules, "transformer_engine.pytorch", package.pytorch)
    for name in KERNELS:
        patch.setenv(f"NVTE_{name.upper()}_ATTN", "1")
    return load(patch, "te_attention")


def in_use(given, side):
    """The packed tokens that belong to a sequence."""
    counted, padded = given[f"cu_seqlens_{side}"], given[f"cu_seqlens_{side}_padded"]
    starts = counted if padded is None else padded
    assert counted.dtype == starts.dtype == torch.int32
    return torch.cat([start + torch.arange(length) for start, length in zip(starts, counted.diff())])


def unpacked(x, present):
    return x.new_zeros((*present.shape, *x.shape[1:])).index_put((present,), x)


def after_a_canary(x):
    return torch.cat([x.new_zeros(128), x.flatten()])[128:].view(x.shape)


@pytest.mark.parametrize("name", KERNELS)
def test_routes_enable_one_back_end_and_give_a_layout_and_mask_that_the_library_reads_as_meant(monkeypatch, name):
    enabled = set()
    check(getattr(adapter(monkeypatch, enabled), name), prepare=after_a_canary)
    assert enabled == {(name,)}


def test_routes_export(monkeypatch):
    check_exports(adapter(monkeypatch, set()).unfused)


def test_gradients_pass_through_the_copy_of_each_input(monkeypatch):
    x = torch.randn(3, 8, requires_grad=True)
    adapter(monkeypatch, set()).at_start_of_storage(x[1:, :4]).sum().backward()
    assert x.grad.sum() == x.grad[1:, :4].sum() == 8
