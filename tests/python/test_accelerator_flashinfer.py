"""FlashInfer's signatures, head size check and reading of page lists.

Its own references take no window, softcap or mask, so the results come from flash-attn's, whose `causal` and left
window it shares, and are compared with FlashInfer's where those apply.
"""

import math

import pytest
import torch
from accelerator_support import FlashReference, bind, check, check_exports, libraries, load, masked_attention


def adapters(patch):
    reference = FlashReference(libraries(patch))
    import flashinfer
    from flashinfer.trace.templates import attention as own

    def attend(q, k, v, given, **layout):
        flashinfer.prefill._check_head_dim(q.shape[-1], v.shape[-1], given.get("backend", "fa2"))
        scale, softcap, window = given["sm_scale"], given["logits_soft_cap"] or 0.0, (given["window_left"], -1)
        causal = given.get("causal", False)
        return reference(q, k, v, scale=scale, causal=causal, window=window, softcap=softcap, **layout)

    def returned(out, lse, given):
        """Its log-sum-exp is in base 2, with the heads last."""
        assert given.get("lse_base", "log2") == "log2" and given.get("lse_layout", "NH") == "NH"
        return (out, lse.mT.reshape(out.shape[:-1]) / math.log(2)) if given["return_lse"] else out

    def single(function, plain):
        def call(q, k, v, **options):
            given = bind(function, q, k, v, **options)
            assert given["kv_layout"] == "NHD" and given.get("backend") != "auto"
            if given.get("custom_mask") is not None:
                left, behind = (
                    given["window_left"],
                    torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k)),
                )
                visible = given["custom_mask"] & ((behind <= left) | (left < 0))
                return returned(*masked_attention(q, k, v, visible, given["sm_scale"], given["logits_soft_cap"]), given)
            out, lse = attend(q.view(1, -1, *q.shape[-2:]), k[None], v[None], given)
            out = out.view(*q.shape[:-1], -1)
            if given["window_left"] < 0 and not given["logits_soft_cap"] and k.shape == v.shape and len(q) <= len(k):
                out = plain(q, k, v, **options)
            return returned(out, lse, given)

        return call

    def batched(wrapper, planner, prefix):
        class Batch:
            def __init__(self, *args, **options):
                self.built = bind(wrapper.__init__, self, *args, **options)
                assert self.built["kv_layout"] == "NHD" and self.built["backend"] != "auto"

            def plan(self, *args, **options):
                self.given = bind(planner, self, *args, **options)

            def run(self, q, cache, *extra, **options):
                own_run = prefill.run if wrapper is sink else wrapper.run
                given = self.given | bind(own_run, self, q, cache, **options)
                given["window_left"], sinks = self.given["window_left"], None
                assert bool(extra) == (wrapper is sink)
                if extra:
                    names = "q_data_type", "kv_data_type", "head_dim_qk", "head_dim_vo", "window_left"
                    variant = [self.built[name] for name in names]
                    assert variant == [q.dtype, q.dtype, q.shape[2], q.shape[2], given["window_left"]]
                    jit = sink._sink_jit_args(q.device, self.built["backend"], *variant)[1]
                    assert jit[7:11] == [["sink"], ["float"], ["sm_scale"], ["double"]] and not given["logits_soft_cap"]
                    sinks, given["sm_scale"] = extra
                starts, pages, last = (given[prefix + name] for name in ("indptr", "indices", "last_page_len"))
                assert {starts.dtype, pages.dtype, last.dtype} == {torch.int32} and starts[-1] == len(pages)
                assert (given["num_qo_heads"], given["q_data_type"]) == (q.shape[1], q.dtype)
                assert (given["page_size"], given["num_kv_heads"]) == cache[0].shape[1:3]
                table = torch.nn.utils.rnn.pad_sequence(pages.split(starts.diff().tolist()), batch_first=True)
                ends = flashinfer.get_seq_lens(starts, last, given["page_size"])
                cu_q = given.get("qo_indptr", torch.arange(len(q) + 1).int())
                return returned(*attend(q, *cache, given, cu_q=cu_q, ends=ends, table=table, sinks=sinks), given)

        return Batch

    prefill, decode = flashinfer.BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchDecodeWithPagedKVCacheWrapper
    sink = flashinfer.BatchAttentionWithAttentionSinkWrapper
    for name, replacement in {
        "single_prefill_with_kv_cache": single(flashinfer.single_prefill_with_kv_cache, own._single_prefill_reference),
        "single_decode_with_kv_cache": single(flashinfer.single_decode_with_kv_cache, own._single_decode_reference),
        "BatchPrefillWithPagedKVCacheWrapper": batched(prefill, prefill.plan, "paged_kv_"),
        "BatchAttentionWithAttentionSinkWrapper": batched(sink, sink.plan, "paged_kv_"),
        # Its `plan` passes its keywords on to this.
        "BatchDecodeWithPagedKVCacheWrapper": batched(decode, decode._plan_impl, ""),
    }.items():
        patch.setattr(flashinfer, name, replacement)
    kernels = load(patch, "flashinfer_kernels")
    patch.setattr(kernels, "WORKSPACE_BYTES", 16)
    return {"fa2": kernels, "fa3": load(patch, "flashinfer_hopper")}


@pytest.mark.parametrize("name", ["fa2", "fa3"])
def test_routes_fit_the_signatures_and_match_the_references(monkeypatch, name):
    check(adapters(monkeypatch)[name].kernels)


def test_routes_export(monkeypatch):
    check_exports(adapters(monkeypatch)["fa2"].kernels)


@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_the_library_reads_each_length_back_from_the_page_lists(monkeypatch, page_size):
    kernels, ends = adapters(monkeypatch)["fa2"], torch.tensor([0, 1, 4, 5, 0, 16])
    table = torch.arange(6 * 16).view(6, 16).int()
    starts, pages, last = kernels.page_lists(table, ends, page_size)
    assert kernels.flashinfer.get_seq_lens(starts, last, page_size).tolist() == ends.tolist()
    assert pages.tolist() == [page for b, end in enumerate(ends) for page in table[b, : -(-end // page_size)]]
