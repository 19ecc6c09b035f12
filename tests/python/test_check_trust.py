"""`attnfuzz check` passes nothing that it has not judged, and names no cause that it cannot show."""

import json
import pickle
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from test_check import causes, exact, randn, saved
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuzz

PADDING = torch.arange(10) < torch.tensor([[10], [6]])


def inputs(shape=(2, 4, 10, 16), dtype=torch.float32):
    return dict(zip("qkv", randn(*[shape] * 3, dtype=dtype)))


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("attention_mask", PADDING.long()),
        ("Attention_Mask", PADDING.float()),
        ("attn_mask", PADDING[:, None, None]),
        ("attn_mask", PADDING[:, None, None].expand(2, 4, 10, 10).flatten(0, 1)),
    ],
)
def test_a_mask_is_read_under_its_usual_names(cli, name, mask):
    q, k, v = inputs().values()
    tensors = {"query_states": q, "KEY_STATES": k, "value": v, name: mask}
    cli(*saved(cli, **tensors, attn_output=sdpa(q, k, v, PADDING[:, None, None])))
    assert causes(cli.json(*saved(cli, **tensors, attn_output=sdpa(q, k, v)), status=1)) == {"attn_output": "padding"}


def test_the_zeros_that_a_kernel_leaves_for_padded_queries_are_no_fault(cli):
    out = sdpa(*inputs().values(), PADDING[:, None, None])
    check = saved(cli, **inputs(), attention_mask=PADDING.long(), out=out * PADDING[:, None, :, None])
    cli(*check)
    q, k, v = (x.requires_grad_() for x in inputs().values())
    dropped = sdpa(q, k, v, PADDING[:, None, None]) * PADDING[:, None, :, None]
    [dk] = torch.autograd.grad(dropped, k, v)
    attnfuzz.assert_attention(dropped, q, k, v, mask=PADDING.long(), d_out=v, dk=dk)
    cli(
        *saved(cli, **inputs(), attention_mask=PADDING.long(), out=out * PADDING.roll(-1, 1)[:, None, :, None]),
        status=1,
    )


def test_other_results_are_judged_under_their_usual_names(cli):
    q, k, v = (x.requires_grad_() for x in inputs().values())
    out, lse = sdpa(q, k, v), (q @ k.mT / 4).logsumexp(-1)
    [dq] = torch.autograd.grad(out, q, v)
    tensors = {"Q": q, "K": k, "V": v, "O": out, "dO": v}
    cli(*saved(cli, **tensors, softmax_lse=lse, dQ=dq))
    assert set(causes(cli.json(*saved(cli, **tensors, softmax_lse=lse + 1, dQ=-dq), status=1))) == {"lse", "dq"}


def test_stored_options_are_read_from_every_format(cli):
    tensors = inputs() | {"out": sdpa(*inputs().values(), scale=0.5, is_causal=True)}
    torch.save(tensors | {"scale": 0.5, "is_causal": True, "dropout_p": 0.0, "mask": None}, cli.folder / "a.pt")
    np.savez(cli.folder / "a.npz", **tensors, softmax_scale=0.5, causal=True)
    save_file(tensors, cli.folder / "a.safetensors", {"scale": "0.5", "causal": "True", "format": "pt"})
    for file in ["a.pt", "a.npz", "a.safetensors"]:
        cli("check", file)
        assert causes(cli.json("check", file, "--scale", 0.25, status=1)) == {"out": "scale"}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"key_padding_mask": PADDING}, "`key_padding_mask` may be needed for the right answer"),
        ({"cu_seqlens": torch.tensor([0, 10, 20])}, "--ignore cu_seqlens"),
        ({"mask": PADDING, "attention_mask": PADDING}, "could each be `mask`"),
        ({"sliding_window": torch.tensor(4)}, "--window 3,0"),
        ({"output": PADDING.float()}, "pass --out output"),
        ({"dq_triton": PADDING.float()}, "--ignore dq_triton"),
        ({"kwargs.scaling": torch.tensor(0.5)}, "--ignore kwargs.scaling"),
        ({"dropout_p": torch.tensor(0.1)}, "dropout"),
        ({"attn_mask": PADDING[:, None, None].float()}, "store a 0/1 mask as bool"),
    ],
)
def test_a_tensor_whose_meaning_is_unclear_is_named(cli, more, words):
    check = saved(cli, **inputs(), out=sdpa(*inputs().values()), **more)
    assert words in cli.error(*check)
    assert f"`{list(more)[-1]}`" in cli(*check, *(f"--ignore={name}" for name in more)).stdout.partition("not used:")[2]


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_merged_heads_are_read_once_their_number_is_given(cli, kv_heads):
    q, k, v = randn((2, 4, 10, 16), *[(2, kv_heads, 10, 16)] * 2, dtype=torch.float32)
    tensors = {"q": q, "k": k, "v": v, "out": sdpa(q, k, v, enable_gqa=True)}
    merged = {name: x.transpose(1, 2).flatten(2) for name, x in tensors.items()}
    errors = cli.error(*saved(cli, **merged))
    assert "[2, 10, 64]" in errors and "--heads" in errors
    cli(*saved(cli, **merged), "--heads", 4)
    cli(*saved(cli, **merged | {"out": merged["out"].roll(1, 0)}), "--heads", 4, status=1)
    attnfuzz.assert_attention(merged["out"][0], merged["q"][0], merged["k"][0], merged["v"][0], heads=4)


@pytest.mark.parametrize("shape", [(10, 16), (3, 10, 16)])
def test_tensors_without_a_batch_or_heads_are_read(cli, shape):
    tensors = inputs(shape)
    check = saved(cli, **tensors, out=sdpa(*tensors.values()), out_bad=sdpa(*tensors.values(), scale=1))
    assert causes(cli.json(*check, status=1)) == {"out_bad": "scale"}


def test_a_narrower_output_passes_only_when_that_is_said_to_be_intended(cli):
    out = sdpa(*inputs().values()).bfloat16()
    assert "narrower" in cli.error(*saved(cli, **inputs(), out=out))
    cli(*saved(cli, **inputs(), out=out), "--dtype", "bf16")
    with pytest.raises(ValueError, match="narrower"):
        attnfuzz.assert_attention(out, *inputs().values())


def test_nan_in_an_empty_row_is_a_finding_unless_it_is_allowed():
    mask = torch.ones(10, 10).tril(-1).bool()[None, None]
    q, k, v = inputs().values()
    out = (q @ k.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ v
    with pytest.raises(AssertionError, match="cause: empty-row"):
        attnfuzz.assert_attention(out, q, k, v, mask=mask)
    attnfuzz.assert_attention(out, q, k, v, mask=mask, empty_rows="any")


def test_gradients_are_judged_beside_an_empty_row_or_said_not_to_be():
    mask = torch.ones(10, 10).tril(-1).bool()[None, None]
    q, k, v = (x.requires_grad_() for x in inputs().values())

    def check(out, d_out, gain):
        [dv] = torch.autograd.grad(out, v, d_out, retain_graph=True)
        attnfuzz.assert_attention(out, q, k, v, mask=mask, d_out=d_out, dv=dv * gain)

    averaged = (q @ k.mT / 4).masked_fill(~mask, -1e30).softmax(-1) @ v
    for out, d_out in [(sdpa(q, k, v, mask), q), (averaged, q * mask.any(-1, keepdim=True))]:
        check(out, d_out, 1)
        with pytest.raises(AssertionError, match="cause: gain"):
            check(out, d_out, 1.5)
    with pytest.raises(ValueError, match="set `d_out` to zero"):
        check(averaged, q, 1)


@pytest.mark.parametrize(
    ("share", "where"),
    [(0.04, ...), (0.1, ...), (0.25, ...), (0.06, (0, 2)), (0.12, (0, 1, 77)), (0.1, (..., 5))],
)
def test_noise_is_a_finding_with_no_cause_however_wide_the_bound(cli, share, where):
    tensors = inputs((1, 4, 300, 128), torch.bfloat16)
    out = exact(*tensors.values())
    cli(*saved(cli, **tensors, out=out))
    out[where] += share * out.std() * torch.randn(out[where].shape, generator=torch.Generator().manual_seed(1))
    assert causes(cli.json(*saved(cli, **tensors, out=out), status=1)) == {"out": None}


@pytest.mark.parametrize("gain", [0.8, 1.02, 1.05, 1.3])
def test_a_gain_is_not_taken_for_a_scale(cli, gain):
    tensors = inputs((1, 2, 300, 128), torch.bfloat16)
    out = (gain * sdpa(*(x.float() for x in tensors.values()))).bfloat16()
    assert causes(cli.json(*saved(cli, **tensors, out=out), status=1)) == {"out": "gain"}


def test_noise_in_a_gradient_is_a_finding_and_eager_rounding_is_not(cli):
    q, k, v = (x.requires_grad_() for x in inputs((1, 2, 200, 64), torch.bfloat16).values())
    out = (q @ k.mT / 8).softmax(-1) @ v
    tensors = {"q": q, "k": k, "v": v, "out": out, "d_out": v.flip(2)}
    gradients = dict(zip(["dq", "dk", "dv"], torch.autograd.grad(out, [q, k, v], v.flip(2))))
    cli(*saved(cli, **tensors, **gradients))
    noisy = {name: x + 0.08 * x.std() * k.flip(3) for name, x in gradients.items()}
    assert causes(cli.json(*saved(cli, **tensors, **noisy), status=1)) == dict.fromkeys(noisy)


def test_a_large_tensor_that_is_not_needed_is_not_read(cli):
    saved(cli, **inputs(), out=sdpa(*inputs().values()))
    whole = (cli.folder / "layer.safetensors").read_bytes()
    [length] = struct.unpack("<Q", whole[:8])
    header, data = json.loads(whole[8 : 8 + length]), whole[8 + length :]
    header["weights"] = {"dtype": "U8", "shape": [12 << 30], "data_offsets": [len(data), len(data) + (12 << 30)]}
    with (cli.folder / "layer.safetensors").open("wb") as file:
        file.writelines([struct.pack("<Q", len(text := json.dumps(header).encode())), text, data])
        file.truncate(file.tell() + (12 << 30))
    limited = ["sh", "-c", 'ulimit -v 4194304; exec "$@"', "sh"]
    assert "not used: `weights`" in cli("check", "layer.safetensors", prefix=limited).stdout


def test_nested_files_are_read_and_others_refused_for_the_true_reason(cli):
    tensors = inputs() | {"out": sdpa(*inputs().values())}
    torch.save({"layers": [tensors, tensors | {"out": tensors["q"]}]}, cli.folder / "nested.pt")
    assert "--prefix layers.0" in cli.error("check", "nested.pt")
    cli("check", "nested.pt", "--prefix", "layers.1", status=1)
    torch.save(tensors, cli.folder / "legacy.pt", _use_new_zipfile_serialization=False)
    assert "legacy format" in cli.error("check", "legacy.pt")
    (cli.folder / "plain.pkl").write_bytes(pickle.dumps(tensors))
    assert "pickle of protocol" in cli.error("check", "plain.pkl")
    torch.save(tensors | {"positions": np.arange(3)}, cli.folder / "numpy.pt")
    assert "it holds a numpy" in cli.error("check", "numpy.pt")
    quantised = tensors | {"k": tensors["k"].to(torch.float8_e4m3fn)}
    torch.save(quantised, cli.folder / "fp8.pt")
    for check in [("check", "fp8.pt"), saved(cli, **quantised)]:
        assert "must both be codes of one dtype" in cli.error(*check)


def test_a_mask_at_the_top_of_a_nested_file_holds_for_its_groups(cli):
    layer = {f"layers.0.{name}": x for name, x in (inputs() | {"out": sdpa(*inputs().values())}).items()}
    check = saved(cli, **layer, attention_mask=PADDING.long())
    assert causes(cli.json(*check, "--prefix", "layers.0", status=1)) == {"layers.0.out": "padding"}


def test_a_fault_in_some_rows_is_not_put_down_to_precision(cli):
    q, k, v = inputs((1, 4, 256, 64), torch.bfloat16).values()
    v, mask = v + torch.linspace(-1, 1, 64).bfloat16(), torch.ones(256, 256).tril().bool()
    mask[[63, 127, 191], [64, 128, 192]] = True
    check = saved(cli, q=q, k=k, v=v, out=exact(q, k, v, attn_mask=mask))
    assert causes(cli.json(*check, "--causal", status=1)) == {"out": None}


def test_one_wrong_tile_of_a_gradient_or_a_shifted_lse_is_a_finding(cli):
    q, k, v = (x.requires_grad_() for x in inputs((1, 2, 256, 128), torch.bfloat16).values())
    out, lse = sdpa(q, k, v), (q.float() @ k.float().mT * 128**-0.5).logsumexp(-1)
    results = dict(zip(["dq", "dk", "dv"], torch.autograd.grad(out, [q, k, v], v.flip(2))))
    cli(*saved(cli, q=q, k=k, v=v, out=out, d_out=v.flip(2), lse=lse, **results))
    for gradient in results.values():
        gradient[:, :, -32:] *= 1.25
    check = saved(cli, q=q, k=k, v=v, out=out, d_out=v.flip(2), lse=lse + 0.2, **results)
    assert causes(cli.json(*check, status=1)) == dict.fromkeys(["lse", *results])
