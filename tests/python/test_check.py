"""`attnfuzz check` on captured tensors, among them five public reports at their real sizes."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import scaled_dot_product_attention as sdpa


def randn(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def saved(cli, **tensors):
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, cli.folder / "layer.safetensors")
    return "check", "layer.safetensors"


def causes(record):
    return {finding["backend"]: finding["cause"] for finding in record["findings"]}


def exact(q, k, v, **options):
    return sdpa(q.float(), k.float(), v.float(), **options).to(q.dtype)


def test_eager_bf16_against_flash_is_rounding(cli):
    q, k, v = randn(*[(1, 40, 128, 128)] * 3)
    scores = q @ k.mT * torch.tensor(128**-0.5, dtype=q.dtype)
    eager = scores.masked_fill(torch.ones(128, 128).triu(1) > 0, -torch.inf).softmax(-1) @ v
    record = cli.json(*saved(cli, q=q, k=k, v=v, out_eager=eager, out_flash=sdpa(q, k, v, is_causal=True)), "--causal")
    models = {each["name"]: each["precision"] for each in record["backends"]}
    assert models == {"out_eager": "default", "out_flash": "f32-scores"}


def test_a_missing_scale_is_named(cli):
    q, k, v = randn(*[(2, 32, 9, 128)] * 3, dtype=torch.float16)
    check = saved(cli, q=q, k=k, v=v, out_eager=(q @ k.mT).softmax(-1) @ v, out_sdpa=sdpa(q, k, v))
    [finding] = cli.json(*check, status=1)["findings"]
    assert (finding["backend"], finding["cause"]) == ("out_eager", "scale")
    assert "1/sqrt(128) = 0.08839 behaves as 1." in finding["detail"]


def test_577_rounded_tokens_are_rounding(cli):
    q, k, v = randn(*[(1, 16, 577, 64)] * 3)
    text = cli(*saved(cli, q=q, k=k, v=v, out=sdpa(q, k, v, scale=1.0)), "--scale", 1).stdout
    assert "within rounding" in text and "`f32-scores`" in text


@pytest.mark.parametrize("told", [{"q_offset": torch.tensor([16])}, {"kv_end": torch.tensor([17])}])
def test_unused_slots_of_a_static_cache_are_named(cli, told):
    q, k, v = randn((1, 32, 1, 128), *[(1, 8, 512, 128)] * 2)
    k[:, :, 17:] = v[:, :, 17:] = 0
    check = saved(cli, q=q, k=k, v=v, out=sdpa(q, k, v, enable_gqa=True), **told)
    assert causes(cli.json(*check, "--causal", "--align", "bottom-right", status=1)) == {"out": "padding"}


def test_an_exclusive_window_edge_is_named(cli):
    q, k, v = randn(*[(1, 64, 2048, 64)] * 3, dtype=torch.float16)
    distance = torch.arange(2048)[:, None] - torch.arange(2048)
    out = exact(q, k, v, scale=1.0, attn_mask=(distance >= 0) & (distance < 1024))
    check = saved(cli, **{name: x.permute(2, 0, 1, 3) for name, x in {"q": q, "k": k, "v": v, "out": out}.items()})
    [finding] = cli.json(*check, "--scale", 1, "--window", "1024,0", "--layout", "sbhd", status=1)["findings"]
    assert finding["detail"].startswith("The window leaves out its leftmost key: (1024, 0) behaves as (1023, 0).")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_file_format_gives_the_same_answer(cli, dtype):
    q, k, v = randn(*[(2, 3, 20, 16)] * 3, dtype=dtype)
    tensors = {"q": q, "k": k, "v": v, "out": exact(q, k, v, scale=0.5)}
    torch.save(tensors, cli.folder / "layer.pt")
    np.savez_compressed(cli.folder / "layer.npz", **{name: x.float().numpy() for name, x in tensors.items()})
    for check in (saved(cli, **tensors), ("check", "layer.pt"), ("check", "layer.npz")):
        cli(*check, "--scale", 0.5)
        assert causes(cli.json(*check, status=1)) == {"out": "scale"}


def test_masks_as_libraries_build_them(cli):
    q, k, v = randn((2, 4, 5, 16), *[(2, 4, 12, 16)] * 2, dtype=torch.float16)
    padding = torch.arange(12) >= torch.tensor([[0], [4]])
    mask = padding[:, None, None]
    additive = [torch.where(mask, 0.0, hidden).half() for hidden in (-torch.inf, -65504.0, -1e4)]
    for form in (mask, padding, padding.long(), mask.expand(2, 4, 5, 12), *additive):
        check = saved(cli, q=q, k=k, v=v, mask=form, out=exact(q, k, v, attn_mask=mask), out_bad=exact(q, k, v))
        assert causes(cli.json(*check, status=1)) == {"out_bad": "padding"}


def test_another_axis_order_is_a_cause(cli):
    q, k, v = randn(*[(2, 8, 8, 16)] * 3)
    check = saved(cli, q=q, k=k, v=v, out=exact(q, k, v).transpose(1, 2))
    [finding] = cli.json(*check, status=1)["findings"]
    assert finding["cause"] == "layout" and "--out-layout bshd" in finding["detail"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.update(values_2=tensors.pop("v")), "the tensor `v` is missing"),
        (lambda tensors: tensors.update(k=tensors["k"][:, :, :4]), "shapes disagree"),
        (lambda tensors: tensors.update(out=tensors["out"][:, :, :4]), "`out`: its shape is"),
        (lambda tensors: tensors["k"][0, 1, 2, 3].fill_(torch.nan), "`k` holds a non-finite value"),
        (lambda tensors: tensors.update(mask=torch.ones(7, 7, dtype=torch.bool)), "does not broadcast"),
        (lambda tensors: tensors.update(q=tensors["q"][:, :, :2], out=tensors["out"][:, :, :2]), "--align"),
    ],
)
def test_a_capture_that_cannot_be_judged(cli, change, words):
    change(tensors := dict(zip(["q", "k", "v", "out"], randn(*[(1, 2, 6, 8)] * 4))))
    assert words in cli.error(*saved(cli, **tensors), "--causal")


def test_a_pickle_runs_no_code(cli):
    class Payload:
        def __reduce__(self):
            return open, (str(cli.folder / "ran"), "w")

    torch.save({"q": Payload()}, cli.folder / "layer.pt")
    assert "tensors alone" in cli.error("check", "layer.pt")
    assert not (cli.folder / "ran").exists()


def test_a_narrow_output_does_not_loosen_the_bound_of_another(cli):
    q, k, v = randn(*[(1, 2, 20, 16)] * 3, dtype=torch.float32)
    half = sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16())
    check = saved(cli, q=q, k=k, v=v, out=sdpa(q, k, v) * 1.005, out_half=half)
    assert list(causes(cli.json(*check, status=1))) == ["out"]


def test_a_mask_that_is_ignored_or_inverted_is_named(cli):
    q, k, v = randn(*[(2, 2, 12, 16)] * 3, dtype=torch.float32)
    mask = torch.ones(12, 12).tril().bool() & (torch.arange(12) < torch.tensor([9, 12]).view(2, 1, 1, 1))
    check = saved(cli, q=q, k=k, v=v, mask=mask, out=sdpa(q, k, v), out_inverted=sdpa(q, k, v, attn_mask=~mask))
    assert causes(cli.json(*check, status=1)) == {"out": "mask", "out_inverted": "mask"}


def test_scores_that_rounding_ties_are_not_suspected(cli):
    q, k, v, mean = randn(*[(2, 8, 16, 80)] * 3, (80,))
    q, k = q + 5 * mean, k + 5 * mean
    out = (torch.tanh(q @ k.mT * 80**-0.5 / 50) * 50).softmax(-1) @ v
    assert (
        cli.json(*saved(cli, q=q, k=k, v=v + 8, out=out.float().add(8).bfloat16()), "--softcap", 50)["findings"] == []
    )


def test_a_slight_gain_is_not_put_down_to_precision(cli):
    q, k, v = randn(*[(1, 2, 40, 16)] * 3, dtype=torch.float32)
    rounded = exact(*(x.half() for x in (q, k, v))).float()
    check = saved(cli, q=q, k=k, v=v, out_small=exact(q, k, v) * 0.999, out_rounded=rounded)
    record = cli.json(*check, status=1)
    assert causes(record) == {"out_small": "gain", "out_rounded": "precision"}
    assert any("0.999 times what it should be" in each["detail"] for each in record["findings"])
