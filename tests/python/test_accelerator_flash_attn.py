"""flash-attn 2 and 3. Their extensions cannot be built here, so signatures and the reference come from the source."""

import sys
import types

import pytest
from accelerator_support import FlashReference, bind, check, check_exports, definitions, libraries, load

from attnfuzz import Unsupported
from attnfuzz.adapters.gpu import refusing

INTERFACES = {2: ("flash_attn", "flash_attn"), 3: ("flash_attn_interface", "hopper")}
FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")


def adapter(patch, version):
    source, (name, folder) = libraries(patch), INTERFACES[version]
    reference, module = FlashReference(source), types.ModuleType(name)

    def on_reference(function):
        def call(*args, **kwargs):
            given = bind(function, *args, **kwargs)
            table, starts = given.get("block_table", given.get("page_table")), given.get("cache_leftpad")
            assert version == 3 or table is None or starts is None
            for side in "qk":
                cumulative = given.get(f"cu_seqlens_{side}")
                assert cumulative is None or cumulative.diff().max() <= given[f"max_seqlen_{side}"]
            out, lse = reference(
                *list(given.values())[:3],
                scale=given["softmax_scale"],
                causal=given["causal"],
                window=given["window_size"],
                softcap=given["softcap"],
                cu_q=given.get("cu_seqlens_q"),
                cu_k=given.get("cu_seqlens_k"),
                starts=starts,
                ends=given.get("cache_seqlens"),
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


def test_only_a_listed_message_becomes_a_skip():
    with pytest.raises(Unsupported, match=r"^too wide$"), refusing("too long", "too wide"):
        raise ValueError("a head of 300 is too wide")
    with pytest.raises(ValueError, match="illegal"), refusing("too wide"):
        raise ValueError("illegal memory access")
