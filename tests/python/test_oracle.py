"""The oracle against PyTorch in float64, with its autograd, and against 60-digit arithmetic."""

import json
import random
import subprocess

import mpmath
import torch
from conftest import ROOT


def draw(seed, longest, spread):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group, size, value_size = (dice.randint(1, most) for most in (2, 2, 3, 20, 9))
    rows, keys, heads = dice.randint(1, longest), dice.randint(2, longest), kv_heads * group
    tensors = {
        "q": spread * torch.randn(batch, heads, rows, size),
        "k": torch.randn(batch, kv_heads, keys, size),
        "v": torch.randn(batch, kv_heads, keys, value_size),
        "d_out": torch.randn(batch, heads, rows, value_size),
    }
    optional = {
        "mask": (torch.rand(batch, 1, rows, keys) < 0.7).float(),
        "bias": torch.randn(dice.choice([1, batch]), dice.choice([1, heads]), dice.choice([1, rows]), keys),
        "alibi_slopes": torch.rand(1, heads, 1, 1),
        "sinks": torch.randn(1, heads, 1, 1),
    }
    tensors |= {name: each for name, each in optional.items() if dice.random() < 0.4}
    sequences = [
        {"q_len": rows, "q_offset": dice.randint(-2, keys), "kv_start": dice.randint(0, 1), "kv_end": keys - b}
        for b in range(batch)
    ]
    sizes = {"batch": batch, "q_heads": heads, "kv_heads": kv_heads, "q_len": rows, "kv_len": keys}
    options = {
        "shape": sizes | {"head_dim": size, "value_dim": value_size},
        "scale": dice.uniform(-1, 1),
        "softcap": dice.choice([None, 2.0, 50.0]),
        "causal": dice.random() < 0.5,
        "window": {side: dice.choice([None, dice.randint(0, keys)]) for side in ("left", "right")},
        "sequences": sequences,
    }
    return options, tensors


def oracle(folder, cases):
    for number, (options, tensors) in enumerate(cases):
        stored = {
            name: {"dtype": "f32", "dims": x.shape, "rows": x.flatten(0, 2).tolist()} for name, x in tensors.items()
        }
        file = {"version": 1, "backend": {"name": "flash"}, "case": options | stored}
        (folder / f"{number}.json").write_text(json.dumps(file))
    paths = [folder / f"{number}.json" for number in range(len(cases))]
    return map(json.loads, subprocess.check_output([ROOT / "target/release/examples/reference", *paths]).splitlines())


def layout(options, tensors):
    """Which keys each row sees, and how far behind it each lies."""
    offset, start, end = (
        torch.tensor([each[field] for each in options["sequences"]]).view(-1, 1, 1, 1)
        for field in ("q_offset", "kv_start", "kv_end")
    )
    key = torch.arange(options["shape"]["kv_len"])
    behind = torch.arange(options["shape"]["q_len"])[:, None] + offset - key
    left, right = (1 << 20 if side is None else side for side in options["window"].values())
    seen = (key >= start) & (key < end) & (behind <= left) & (-behind <= (0 if options["causal"] else right))
    return seen & (tensors.get("mask", torch.ones(1)) > 0), behind


def test_the_oracle_agrees_with_pytorch_in_float64(tmp_path):
    cases = [draw(seed, 300 if seed % 8 == 0 else 30, 1) for seed in range(80)]
    for (options, tensors), answers in zip(cases, oracle(tmp_path, cases), strict=True):
        wide, (seen, behind) = {name: x.double() for name, x in tensors.items()}, layout(options, tensors)
        q, k, v = (wide[name].requires_grad_() for name in "qkv")
        keys, values = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores, cap = q @ keys.mT * options["scale"], options["softcap"]
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores + wide.get("bias", 0) - wide.get("alibi_slopes", 0) * behind.abs()
        # A sink that is far below every score changes nothing, but it leaves an empty row zeros.
        sinks = wide.get("sinks", torch.tensor(-1e5)).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores.masked_fill(~seen, -torch.inf), sinks], -1)
        out = scores.softmax(-1)[..., :-1] @ values
        expected = dict(zip(["dq", "dk", "dv"], torch.autograd.grad(out, (q, k, v), wide["d_out"])))
        for name, right in {"out": out, "lse": scores.logsumexp(-1), **expected}.items():
            got = torch.tensor([-1e5 if x is None else x for x in answers[name]], dtype=torch.float64)
            torch.testing.assert_close(got, right.detach().flatten(), rtol=1e-11, atol=1e-11)


def test_the_oracle_agrees_with_extended_precision_even_on_large_scores(tmp_path):
    mpmath.mp.dps = 60
    cases = [draw(seed, 5, spread) for seed in range(20) for spread in (1, 300)]
    cases = [(options, {name: tensors[name] for name in "qkv"}) for options, tensors in cases]
    for (options, tensors), answers in zip(cases, oracle(tmp_path, cases), strict=True):
        (q, k, v), seen, cap = (
            (tensors[name].tolist() for name in "qkv"),
            layout(options, tensors)[0],
            options["softcap"],
        )
        got, group = iter(answers["out"]), len(q[0]) // len(k[0])
        for b, h, i in torch.ones(tensors["q"].shape[:3]).nonzero().tolist():
            keys = seen[b, 0, i].nonzero().flatten().tolist()
            scores = [mpmath.fdot(q[b][h][i], k[b][h // group][j]) * options["scale"] for j in keys]
            weights = [mpmath.exp(cap * mpmath.tanh(score / cap) if cap else score) for score in scores]
            for c in range(options["shape"]["value_dim"]):
                right = mpmath.fdot(weights, [v[b][h // group][j][c] for j in keys]) / (mpmath.fsum(weights) or 1)
                assert abs(next(got) - right) < 1e-12
