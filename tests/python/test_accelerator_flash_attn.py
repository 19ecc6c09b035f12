"""flash-attn 2 and 3. Their extensions cannot be built here, so signatures and the reference come from the source."""

import functools
import sys
import types

import pytest
import torch
from accelerator_support import Case, FlashReference, bind, check, check_exports, definitions, libraries, load

import attnfuzz
from attnfuzz import Unsupported
from attnfuzz.adapters.gpu import refusing

INTERFACES = {2: ("flash_attn", "flash_attn"), 3: ("flash_attn_interface", "hopper")}
FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")


def adapter(patch, version, calls=None):
    """`calls` collects the arguments of each call."""
    source, (name, folder) = libraries(patch), INTERFACES[version]
    reference, module = FlashReference(source), types.ModuleType(name)

    def on_reference(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            given = bind(function, *args, **kwargs)
            table, starts = given.get("block_table", given.get("page_table")), given.get("cache_leftpad")
            assert version == 3 or table is None or starts is None
            if calls is not None:
                calls.append(given)
            for side in "qk":
                cumulative, used = given.get(f"cu_seqlens_{side}"), given.get(f"seqused_{side}")
                if cumulative is not None:
                    assert (cumulative.diff() if used is None else used).max() <= given[f"max_seqlen_{side}"]
            q, k, v = list(given.values())[:3]
            descales = {name: x for name, x in given.items() if name.endswith("_descale") and x is not None}
            # It takes fp8 for all three or none, and ignores descales without it.
            assert q.dtype == k.dtype == v.dtype and bool(descales) == (q.dtype == torch.float8_e4m3fn)
            assert not (q.requires_grad and given.get("attention_chunk"))
            out, lse = reference(
                q,
                k,
                v,
                scale=given["softmax_scale"],
                causal=given["causal"],
                window=given["window_size"],
                softcap=given["softcap"],
                cu_q=given.get("cu_seqlens_q"),
                cu_k=given.get("cu_seqlens_k"),
                starts=starts,
                ends=given.get("cache_seqlens", given.get("seqused_k")),
                q_ends=given.get("seqused_q"),
                chunk=given.get("attention_chunk", 0),
                qv=given.get("qv"),
                descales=descales,
                dtype=torch.bfloat16 if descales else None,
                table=table,
                slopes=given.get("alibi_slopes"),
            )
            if given.get("return_softmax_lse") and version == 2:
                return out, lse
            return (out, lse, None) if given.get("return_softmax_lse") or given.get("return_attn_probs") else out

        return call

    for function in definitions(source / folder / "flash_attn_interface.py", *FUNCTIONS):
        setattr(module, function.__name__, on_reference(function))
    patch.setitem(sys.modules, name, module)
    return load(patch, f"flash_attention_{version}")


@pytest.mark.parametrize("version", INTERFACES)
def test_routes_fit_the_signatures_and_match_the_librarys_reference(monkeypatch, version):
    check(adapter(monkeypatch, version).flash)


@pytest.mark.parametrize("version", INTERFACES)
def test_routes_export(monkeypatch, version):
    check_exports(adapter(monkeypatch, version).flash)


@pytest.mark.parametrize("version", INTERFACES)
def test_what_does_not_change_the_answer_still_reaches_the_library(monkeypatch, version):
    calls = []
    for name, route in adapter(monkeypatch, version, calls).flash.items():
        case = Case(route, seed=0)
        case.run()
        assert calls[-1].get("num_splits", 1) == (route.fixed | case.drawn).get("splits", 1), name
        if route.options.get("backward"):
            assert calls[-1]["deterministic"] == route.options.get("deterministic", False), name


@pytest.mark.parametrize(("tokens", "outcome"), [(3, Unsupported), (1, RuntimeError)])
def test_a_failed_reshape_is_a_skip_only_with_graph_padding(monkeypatch, tokens, outcome):
    module, q = adapter(monkeypatch, 2), torch.zeros(tokens, 2, 8)
    monkeypatch.setattr(module.flash_attn, "flash_attn_varlen_func", lambda q, *_, **__: q.reshape(2, 1, 2, 8))
    starts = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], torch.tensor([0, 1, 1]))
    unused = dict.fromkeys(["block_table", "causal", "window", "softcap", "alibi_slopes", "ordered", "with_lse"])
    with pytest.raises(outcome, match="is invalid for input of size"):
        module.varlen(q, q, q, max_seqlen_q=1, max_seqlen_k=1, **starts, **unused)


def test_only_a_listed_message_becomes_a_skip():
    with pytest.raises(Unsupported, match=r"^too wide$"), refusing("too long", "too wide"):
        raise ValueError("a head of 300 is too wide")
    with pytest.raises(ValueError, match="illegal"), refusing("too wide"):
        raise ValueError("illegal memory access")


@pytest.mark.parametrize("version", [2, 3])
def test_watch_reads_its_calls_as_the_reference_does(monkeypatch, tmp_path, version):
    adapter(monkeypatch, version)
    library = sys.modules[INTERFACES[version][0]]
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", library)
    q, k, v = torch.randn(3, 2, 8, 4, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    ends = torch.tensor([0, 5, 16], dtype=torch.int32)
    with attnfuzz.watch(reports=tmp_path) as calls:
        library.flash_attn_func(q[:, :3], k[:, :, :2], v[:, :, :2], causal=True, window_size=(2, 0), softcap=2.0)
        library.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), ends, ends, 11, 11, causal=True)
        library.flash_attn_with_kvcache(q[:, :2], k, v, cache_seqlens=ends[1:] // 2, softmax_scale=0.5, causal=True)
    assert [call.outcome for call in calls] == ["right"] * 3, calls.record["text"]
