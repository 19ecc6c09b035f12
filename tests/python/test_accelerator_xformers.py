"""xformers' own input checks, support checks and masks, with eager attention in place of the kernel."""

import pytest
import torch
from accelerator_support import check, check_exports, libraries, load, masked_attention

from attnfuzz import Unsupported

OPERATORS = {"cutlass": "cutlass", "flash": "flash", "split_k": "triton_splitk"}


def adapter(patch, ran):
    libraries(patch)
    patch.setenv("XFORMERS_ENABLE_TRITON", "1")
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
        elif hasattr(bias, "block_tables"):
            # It takes the logical size, and gives a mask that stops at the last page in use.
            bias = bias.materialize((q.shape[1], bias.block_tables.numel() * bias.page_size))
            bias = torch.nn.functional.pad(bias, (0, k.shape[1] - bias.shape[1]), value=-torch.inf)
        else:
            bias = bias.materialize((q.shape[1], k.shape[1]))
        return masked_attention(q, k, v, bias == 0, inputs.scale), None

    for name in OPERATORS.values():
        patch.setattr(getattr(fmha, name).FwOp, "SUPPORTED_DEVICES", {"cpu"})
        patch.setattr(getattr(fmha, name).FwOp, "apply", classmethod(apply))
    return load(patch, "xformers_fmha")


@pytest.mark.parametrize("name", OPERATORS)
def test_routes_reach_the_named_operator_with_a_bias_that_hides_the_right_keys(monkeypatch, name):
    ran = set()
    module = adapter(monkeypatch, ran)
    check(getattr(module, name))
    assert ran == {getattr(module.fmha, OPERATORS[name]).FwOp}


@pytest.mark.parametrize("name", OPERATORS)
def test_routes_export(monkeypatch, name):
    check_exports(getattr(adapter(monkeypatch, set()), name))


def test_what_the_operator_declines_is_skipped_with_its_reason(monkeypatch):
    q, k = torch.zeros(1, 2, 1, 8).half(), torch.zeros(1, 3, 1, 8).half()
    with pytest.raises(Unsupported, match="Only support LowerTriangularMask if equal"):
        adapter(monkeypatch, set()).top_left(q, k, k, causal=True, op="flash")
