"""Runs an accelerator adapter's routes on a CPU.

Each test module swaps the one call that would launch a kernel for the library's own reference or mask builder,
after binding the arguments to the library's own signature. `check` then holds the route to docs/functions.md.
"""

import ast
import importlib
import inspect
import math
import random
import sys
from pathlib import Path

import pytest
import torch

from attnfuzz import Unsupported
from attnfuzz.standalone import source_of

LIBRARIES = Path(__file__).parents[2] / "target" / "accelerator-libraries"
GARBAGE = 30.0
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
CODES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def libraries(patch):
    """Puts the importable libraries on the path, and returns the folder that holds the others' source."""
    if not (LIBRARIES / "stamp").exists():
        pytest.fail(f"run: scripts/install-accelerator-libraries {sys.executable} {LIBRARIES}", pytrace=False)
    patch.syspath_prepend(LIBRARIES / "site")
    patch.setenv("DO_NOT_TRACK", "1")
    patch.setenv("FLASHINFER_WORKSPACE_BASE", str(LIBRARIES))
    return LIBRARIES / "source"


def load(patch, name):
    """An adapter, which is forgotten again when the patch is undone."""
    name = f"attnfuzz.adapters.{name}"
    patch.setitem(sys.modules, name, None)
    del sys.modules[name]
    return importlib.import_module(name)


def definitions(path, *names, **namespace):
    """Functions and methods from a file whose imports need a compiled extension. `namespace` is their globals."""
    top = ast.parse(path.read_text())
    found = []
    for name in names:
        node = top
        for part in name.split("."):
            node = next(each for each in node.body if getattr(each, "name", None) == part)
        node.decorator_list = []
        module = ast.Module([*ast.parse("from __future__ import annotations").body, node], [])
        exec(compile(module, path, "exec"), namespace)
        found.append(namespace[node.name])
    return found


def bind(function, *args, **kwargs):
    """Every parameter's value in that call. A TypeError if the call does not fit, or leans on **kwargs."""
    signature = inspect.signature(function)
    named = [each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    bound = signature.replace(parameters=named).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def masked_attention(q, k, v, visible, scale=None, softcap=None, bias=None, sinks=None):
    """The output and the log-sum-exp, on [..., L, H, D]. A row that sees nothing gives 0."""
    group = q.shape[-2] // k.shape[-2]
    k, v = (x.float().repeat_interleave(group, -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    if bias is not None:
        scores, visible = scores + bias, visible & (bias > -torch.inf)
    sinks = torch.tensor(-torch.inf) if sinks is None else sinks.view(-1, 1, 1)
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sinks.expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1).nan_to_num()[..., :-1]
    return torch.einsum("...hqk,...khd->...qhd", weights, v).to(q.dtype), scores.detach().logsumexp(-1)


def smallest(sizes, default):
    """The first of the sizes that an option lists."""
    if sizes is None:
        return default
    return int(sizes.replace(",", "-").partition("-")[0]) if isinstance(sizes, str) else sizes[0]


def filled_up(x, length):
    """With garbage after it along the first axis, which is false if it says what is judged."""
    return torch.cat([x, x.new_full((length - len(x), *x.shape[1:]), x.dtype != torch.bool and GARBAGE)])


class Case:
    """A small random problem within a route's limits."""

    def __init__(self, route, seed):
        self.route, self.has, limits = route, set(route.parameters), route.options
        dice, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.batch = smallest(limits.get("batches"), dice.randint(1, 3))
        self.causal = limits.get("always_causal", False) or ("causal" in self.has and dice.random() < 0.5)
        self.window = self.draw_window(dice) if "window" in self.has else None
        # A latent is wide, and `FlashReference` cannot read back a large log-sum-exp.
        self.scale = dice.choice([0.1, 0.3]) / (4 if limits.get("shared_kv") else 1)
        self.softcap = dice.choice([None, 0.7]) if "softcap" in self.has else None
        self.page_size = smallest(limits.get("page_sizes"), 1) * dice.choice([1, 2, 4])
        self.draw_lengths(dice)
        self.mask = torch.rand(self.batch, 1, self.rows, self.slots, generator=self.generator) < 0.7
        self.mask |= "mask" not in self.has

        kv_heads, head_dim = dice.randint(1, 2), max(smallest(limits.get("head_dims"), 8), 8)
        heads = kv_heads * (dice.randint(1, 3) if limits.get("gqa") else 1) * smallest(limits.get("groups"), 1)
        head_dim = dice.choice(limits["head_dims"]) if limits.get("shared_kv") else head_dim
        value_dim = smallest(limits["value_dims"], 0) + 8 * (head_dim == 8) if "value_dims" in limits else head_dim
        self.dtype = next(dtype for name, dtype in DTYPES.items() if name in limits["dtypes"])
        self.q = self.normal(self.batch, self.rows, heads, head_dim)
        self.k = self.normal(self.batch, self.slots, kv_heads, head_dim)
        self.v = self.normal(self.batch, self.slots, kv_heads, value_dim)
        for b, (start, end) in enumerate(zip(self.starts, self.ends)):
            self.v[b, :start] = self.v[b, end:] = GARBAGE
        if limits.get("shared_kv"):
            self.k[..., :value_dim] = self.v

        def sometimes(name, value):
            return value if name in self.has and dice.random() < 0.6 else None

        whole = self.batch, heads, self.rows, self.slots
        bias = self.normal(*(dice.choice([1, n]) if limits.get("bias_broadcast", True) else n for n in whole))
        self.bias = sometimes("bias", bias.float() if limits.get("bias_dtypes") == "f32" else bias)
        self.alibi_slopes = sometimes("alibi_slopes", 0.5 ** torch.arange(1, heads + 1))
        self.sinks = sometimes("sinks", self.normal(heads).float())
        self.draw_serving(dice)
        has_gradients = (limits.get("backward") or "d_out" in self.has) and dice.random() < 0.75
        self.d_out = self.normal(self.batch, self.rows, heads, value_dim) if has_gradients else None
        for b in range(self.batch if has_gradients else 0):
            # What a library gives in an empty row must not reach dK and dV.
            self.d_out[b, ~self.visible(b).any(-1)] = 0

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def draw_window(self, dice):
        left, right = dice.randint(0, 3), dice.randint(0, 3)
        kinds = {"left": [(left, None)], "closed": [(left, right)], "any": [(left, None), (None, right), (left, right)]}
        return dice.choice([None, *kinds[self.route.options.get("windows", "any")]])

    def draw_lengths(self, dice):
        limits = self.route.options
        self.rows = 1 if limits.get("q_lens") == [1] else dice.randint(1, 7)
        self.slots = dice.randint(2, 9) + (self.page_size if "block_table" in self.has else 0)
        square = "align" not in limits and bool(self.causal or self.window)
        bounded = limits.get("lengths") == "q-at-most-kv"
        self.slots = self.rows if square else max(self.slots, self.rows * bounded)
        ragged_q, ragged_k = "cu_seqlens_q" in self.has, bool({"cu_seqlens_k", "kv_end"} & self.has)
        self.q_lens = [dice.randint(1, self.rows) if ragged_q else self.rows for _ in range(self.batch)]
        self.ends = [dice.randint(n if bounded else 1, self.slots) if ragged_k else self.slots for n in self.q_lens]
        self.ends = self.q_lens if square else self.ends
        self.starts = [dice.randrange(end) if "kv_start" in self.has else 0 for end in self.ends]

    def draw_serving(self, dice):
        limits = self.route.options
        self.drawn = {name: dice.choice(values) for name, values in self.route.drawn.items()}
        self.chunk = dice.choice([None, 2, 3]) if "chunk" in self.has else None
        # Each row's keys in any order, with -1 in the place of those that it does not see.
        order = torch.rand(self.batch, self.rows, self.slots, generator=self.generator).argsort()
        self.listed = (torch.rand(order.shape, generator=self.generator) < 0.6) | ("kv_indices" not in self.has)
        self.kv_indices = order.where(self.listed.gather(2, order), -1).int()

        def unused(allowed):
            return dice.randint(0, 2) if allowed and limits.get("graph_padding") else 0

        self.q_room = [length + unused("q_end" in self.has) for length in self.q_lens]
        self.k_room = [length + unused("kv_end" in self.has) for length in self.ends]
        self.tail = unused(True)
        self.codes = CODES[dice.choice(limits["kv_dtypes"])] if "kv_dtypes" in limits else None
        self.descales = {name: self.draw_descale(name) for name in "qkv" if f"{name}_descale" in self.has}
        if self.descales and limits.get("shared_kv"):
            self.descales["v"] = self.descales["k"]

    def draw_descale(self, name):
        """It broadcasts over [B,L,Hkv,D]."""
        shapes = {"tensor": (1, 1, 1), "head": (self.batch, 1, self.k.shape[2]), "token": getattr(self, name).shape[:3]}
        shape = shapes[self.route.options.get("descales", "tensor")]
        return 0.3 + torch.rand((*shape, 1), generator=self.generator)

    def stored(self, name):
        """Q, K or V as the route gets it."""
        x = getattr(self, name)
        return x.to(self.codes) if name in self.descales else x

    def meant(self, name):
        """The values that it stands for."""
        x, descale = self.stored(name), self.descales.get(name)
        return x if descale is None else x.float() * descale.repeat_interleave(x.shape[2] // descale.shape[2], 2)

    def positions(self, b):
        offset = self.ends[b] - self.q_lens[b] if self.route.options.get("align") == "bottom-right" else 0
        return torch.arange(self.rows)[:, None] + offset, torch.arange(self.slots)

    def visible(self, b):
        rows, columns = self.positions(b)
        left, right = self.window or (None, None)
        seen = self.mask[b, 0] & (columns >= self.starts[b]) & (columns < self.ends[b])
        for distance, limit in ((rows - columns, left), (columns - rows, 0 if self.causal else right)):
            seen = seen if limit is None else seen & (distance <= limit)
        if self.chunk:
            seen = seen & (rows // self.chunk == columns // self.chunk)
        return seen & self.listed[b] & (torch.arange(self.rows)[:, None] < self.q_lens[b])

    def shuffled_table(self):
        each = -(-self.slots // self.page_size)
        return torch.randperm(self.batch * each, generator=self.generator).view(self.batch, each).int()

    def paged(self, x, table):
        x = filled_up(x.transpose(0, 1), table.shape[1] * self.page_size).transpose(0, 1)
        return x.reshape(-1, self.page_size, *x.shape[2:])[table.flatten().argsort()]

    def laid_out(self, x, lengths, room):
        """Packed, if there are `lengths`."""
        if lengths:
            tokens = torch.cat([filled_up(x[b, : lengths[b]], room[b]) for b in range(self.batch)])
            return filled_up(tokens, len(tokens) + self.tail)
        return x if self.route.options.get("layout") == "bshd" else x.transpose(1, 2).contiguous()

    def like_q(self, x):
        return self.laid_out(x, "cu_seqlens_q" in self.has and self.q_lens, self.q_room)

    def like_k(self, x):
        return self.laid_out(x, "cu_seqlens_k" in self.has and self.ends, self.k_room)

    def run(self, prepare=lambda x: x):
        """The output, then the log-sum-exp and the gradients where the case has them."""
        table = self.shuffled_table() if "block_table" in self.has else None

        def cached(x):
            return self.like_k(x) if table is None else self.paged(x, table)

        k, v = cached(self.stored("k")), cached(self.stored("v"))
        v = k[..., : v.shape[-1]] if self.route.options.get("shared_kv") else v
        forms = {"tensor": torch.flatten, "head": lambda x: x[:, 0, :, 0], "token": lambda x: cached(x)[..., 0]}
        form = forms[self.route.options.get("descales", "tensor")]
        d_out = None if self.d_out is None else self.like_q(self.d_out)
        values = {
            **{name: getattr(self, name) for name in ("scale", "causal", "window", "softcap", "mask")},
            **{name: getattr(self, name) for name in ("bias", "alibi_slopes", "sinks")},
            **{f"{name}_descale": form(descale) for name, descale in self.descales.items()},
            "chunk": self.chunk,
            "kv_indices": self.kv_indices,
            "out": self.like_q(self.q.new_full((*self.q.shape[:3], v.shape[-1]), torch.nan)),
            "d_out": d_out,
            "q_end": torch.tensor(self.q_lens),
            "kv_start": torch.tensor(self.starts),
            "kv_end": torch.tensor(self.ends),
            "cu_seqlens_q": torch.tensor([0, *self.q_room]).cumsum(0).int(),
            "cu_seqlens_k": torch.tensor([0, *self.k_room]).cumsum(0).int(),
            "max_seqlen_q": self.rows,
            "max_seqlen_k": self.slots,
            "block_table": table,
        }
        keywords = {name: values[name] for name in self.has & values.keys()}
        autograd = d_out is not None and "d_out" not in self.has
        inputs = [prepare(x).detach().requires_grad_(autograd) for x in (self.like_q(self.stored("q")), k, v)]
        results = self.route.function(*inputs, **keywords, **self.drawn, **self.route.fixed)
        results = list(results) if isinstance(results, tuple) else [results]
        results[0] = keywords.get("out", results[0])
        return [*results, *torch.autograd.grad(results[0], inputs, d_out)] if autograd else results

    def expected(self):
        """Each result by name, with which of its elements are judged."""
        visible = torch.stack([self.visible(b) for b in range(self.batch)])[:, None]
        bias = torch.zeros(()) if self.bias is None else self.bias
        if self.alibi_slopes is not None:
            distances = torch.stack([torch.sub(*self.positions(b)).abs() for b in range(self.batch)])
            bias = bias - self.alibi_slopes[:, None, None] * distances[:, None]
        inputs = [self.meant(name).detach().requires_grad_() for name in "qkv"]
        out, lse = masked_attention(*inputs, visible, self.scale, self.softcap, bias, self.sinks)
        seeing = visible.any(-1).mT[..., None].expand(out.shape)
        parts = {"out": (self.like_q(out.to(self.dtype)), self.like_q(seeing))}
        if base := self.route.options.get("lse"):
            pair = lse / (math.log(2) if base == "base-2" else 1), seeing[..., 0].mT
            parts["lse"] = [self.like_q(x.mT).T for x in pair] if "cu_seqlens_q" in self.has else pair
        if self.d_out is not None:
            dq, dk, dv = torch.autograd.grad(out, inputs, self.d_out)
            parts |= {"dq": (self.like_q(dq), ...), "dk": (self.like_k(dk), ...), "dv": (self.like_k(dv), ...)}
        return parts


def check(routes, count=16, prepare=lambda x: x):
    for name, route in routes.items():
        skipped = []
        for seed in range(count):
            case = Case(route, seed)
            try:
                results = case.run(prepare)
            except Unsupported as reason:
                skipped.append(str(reason))
                continue
            for result, (part, (expected, judged)) in zip(results, case.expected().items(), strict=True):
                assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (name, seed, part)
                assert torch.allclose(result[judged], expected[judged], rtol=0.01, atol=0.01), (name, seed, part)
        assert len(skipped) <= count // 4, (name, skipped)


def check_exports(routes):
    """Each route's exported source runs without attnfuzz and defines what its function needs."""
    for name, route in routes.items():
        source, namespace = source_of(route, name, None), {}
        assert "attnfuzz" not in source["prelude"], name
        exec(source["prelude"], namespace)
        case = Case(route, seed=0)
        expected = case.run()
        case = Case(route, seed=0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(route, "function", namespace[source["function"]])
            torch.testing.assert_close(case.run(), expected, equal_nan=True)


class FlashReference:
    """flash-attn's `attention_ref`, one sequence at a time, for the arguments that its kernels take.

    It returns no log-sum-exp, so that is read back from the weight which it leaves to a sink of 0.
    """

    def __init__(self, source):
        import einops

        *_, self.reference = definitions(
            source / "flash_attn/utils/testing.py",
            "construct_local_mask",
            "construct_chunk_mask",
            "attention_ref",
            torch=torch,
            math=math,
            rearrange=einops.rearrange,
            repeat=einops.repeat,
        )
        (self.alibi,) = definitions(
            source / "tests/test_flash_attn.py", "attn_bias_from_alibi_slopes", torch=torch, rearrange=einops.rearrange
        )

    def __call__(
        self,
        q,
        k,
        v,
        *,
        scale,
        causal,
        window,
        softcap=0.0,
        cu_q=None,
        cu_k=None,
        starts=None,
        ends=None,
        table=None,
        slopes=None,
        sinks=None,
        q_ends=None,
        chunk=0,
        qv=None,
        descales=None,
        dtype=None,
    ):
        """`descales` has the reference's keywords. `dtype` is the output's, if that is not Q's."""
        assert all(x is None or x.dtype == torch.int32 for x in (cu_q, cu_k, starts, ends, table, q_ends))
        dtype, q, k, v = dtype or q.dtype, q.float(), k.float(), v.float()
        width = q.shape[-1]
        q = q if qv is None else torch.cat([q, qv.float()], -1)
        queries = q.unbind() if cu_q is None else q.tensor_split(cu_q[1:].tolist())[:-1]
        if table is not None:
            k, v = (x[table.long()].flatten(1, 2) for x in (k, v))
        elif cu_k is not None:
            k, v = (x.tensor_split(cu_k[1:].tolist()) for x in (k, v))
        ends = cu_k.diff() if ends is None and cu_k is not None else ends
        # The reference has no open side, and no scale but the default.
        window = tuple(2**30 if side == -1 else side for side in window)
        factor = 1.0 if scale is None else scale * q.shape[-1] ** 0.5
        outs, sums = [], []
        for b, room in enumerate(queries):
            rows = factor * room[None, : None if q_ends is None else q_ends[b]]
            keys = slice(None if starts is None else starts[b], None if ends is None else ends[b])
            tensors = rows[..., :width], k[b][None, keys], v[b][None, keys]
            bias = None if slopes is None else self.alibi(slopes[None], rows.shape[1], tensors[1].shape[1])
            options = {"causal": causal, "window_size": window, "softcap": softcap, "attn_bias": bias}
            options |= {"attention_chunk": chunk, "qv": None if qv is None else rows[..., width:]}
            options |= {name: descale[b, None] for name, descale in (descales or {}).items()}
            outs.append(filled_up(self.reference(*tensors, learnable_sink=sinks, **options)[0][0], len(room)))
            share = self.reference(*tensors, learnable_sink=torch.zeros(q.shape[-2]), **options)[1][0].sum(-1).detach()
            lse = share.logit() if sinks is None else share.logit().logaddexp(sinks[:, None])
            sums.append(filled_up(lse.T, len(room)))
        if cu_q is None:
            return torch.stack(outs).to(dtype), torch.stack(sums).mT
        return filled_up(torch.cat(outs), len(q)).to(dtype), filled_up(torch.cat(sums), len(q)).T
