"""xformers' own input checks, support checks and masks, with eager attention in place of the kernel."""

import dataclasses

import pytest
import torch
from accelerator_support import check, check_exports, libraries, load, masked_attention

from attnfuzz import Unsupported

OPERATORS = {"cutlass": "cutlass", "flash": "flash"}


def operators(module):
    return {getattr(module, name) for name in ("FwOp", "BwOp") if hasattr(module, name)}


def adapter(patch, ran):
    libraries(patch)
    from xformers.ops import fmha

    def apply(operator, inputs, needs_gradient):
        ran.add(operator)
        q, k, v = (x.flatten(2, -2) for x in (inputs.query, inputs.key, inputs.value))
        bias = inputs.attn_bias
        if isinstance(bias, torch.Tensor):
            assert bias.shape == (q.shape[0], *inputs.query.shape[2:-1], q.shape[1], k.shape[1])
            bias = bias.flatten(1, -3)
        elif bias is None:
            bias = torch.zeros(())
        else:
            bias = bias.materialize((q.shape[1], k.shape[1]))
        out, lse = masked_attention(q, k, v, torch.tensor(True), inputs.scale, bias=bias)
        lse = lse.unflatten(1, inputs.query.shape[2:-1])
        lse = torch.nn.functional.pad(lse, (0, -q.shape[1] % 32 if operator is fmha.cutlass.FwOp else 0))
        return out, fmha.common.Context(out=out, lse=lse) if needs_gradient else None

    def backward(operator, context, inputs, d_out):
        leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in ("query", "key", "value")}
        with torch.enable_grad():
            out, _ = apply(operator, dataclasses.replace(inputs, **leaves), False)
            return fmha.common.Gradients(*torch.autograd.grad(out, list(leaves.values()), d_out))

    for name in OPERATORS.values():
        for operator in operators(getattr(fmha, name)):
            patch.setattr(operator, "SUPPORTED_DEVICES", {"cpu"})
            patch.setattr(operator, "apply", classmethod(apply if operator.__name__ == "FwOp" else backward))
    # It tells the format of a packed log-sum-exp from its shape, and nothing here reads that one.
    patch.setattr(fmha, "_detect_lse_packed_or_raise", lambda lse, inputs: None)
    return load(patch, "xformers_fmha")


@pytest.mark.parametrize("name", OPERATORS)
def test_routes_reach_the_named_operator_with_a_bias_that_hides_the_right_keys(monkeypatch, name):
    ran = set()
    module = adapter(monkeypatch, ran)
    check(getattr(module, name))
    assert ran == operators(getattr(module.fmha, OPERATORS[name]))


@pytest.mark.parametrize("name", OPERATORS)
def test_routes_export(monkeypatch, name):
    check_exports(getattr(adapter(monkeypatch, set()), name))


def test_what_the_operator_declines_is_skipped_with_its_reason(monkeypatch):
    q, k = torch.zeros(1, 2, 1, 8).half(), torch.zeros(1, 3, 1, 8).half()
    with pytest.raises(Unsupported, match="Only support LowerTriangularMask if equal"):
        adapter(monkeypatch, set()).top_left(q, k, k, causal=True, op="flash")
