"""FlashInfer's Hopper kernels, which have no PTX: its signatures, head size check and reading of page lists.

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
    from flashinfer.mla._batch_mla._contracts import MLAInputContract
    from flashinfer.trace.templates import attention as own

    def attend(q, k, v, given, **layout):
        flashinfer.prefill._check_head_dim(q.shape[-1], v.shape[-1], given.get("backend", "fa2"))
        scale, softcap, window = given["sm_scale"], given["logits_soft_cap"] or 0.0, (given["window_left"], -1)
        causal = given.get("causal", False)
        return reference(q, k, v, scale=scale, causal=causal, window=window, softcap=softcap, **layout)

    def returned(out, lse, given):
        """Its log-sum-exp is in base 2, with the heads last."""
        assert given.get("lse_base", "log2") == "log2" and given.get("lse_layout", "NH") == "NH"
        if given.get("out") is not None:
            assert given["out"].shape == out.shape and given["out"].is_contiguous()
            assert given["out"].dtype == (given["o_data_type"] or given["q_data_type"])
            out = given["out"].copy_(out)
        return (out, lse.mT.reshape(out.shape[:-1]).contiguous() / math.log(2)) if given["return_lse"] else out

    def page_table(starts, pages):
        assert {starts.dtype, pages.dtype} == {torch.int32} and starts[-1] == len(pages)
        return torch.nn.utils.rnn.pad_sequence(pages.split(starts.diff().tolist()), batch_first=True)

    def dequantised(q, k, v, given):
        assert (given["q_data_type"], given["kv_data_type"]) == (q.dtype, k.dtype)
        assert given["use_token_head_sf"] == (given["kv_cache_sf"] is not None)
        if given["use_token_head_sf"]:
            return q, *(x.float() * each[..., None] for x, each in zip((k, v), given["kv_cache_sf"]))
        return (x.float() * (given[f"{name}_scale"] or 1) for name, x in zip("qkv", (q, k, v)))

    def single(function, plain):
        def call(q, k, v, **options):
            given = bind(function, q, k, v, **options)
            assert given["kv_layout"] == "NHD" and given.get("backend") != "auto"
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
                assert last.dtype == torch.int32 and given["num_qo_heads"] == q.shape[1]
                assert (given["page_size"], given["num_kv_heads"]) == cache[0].shape[1:3]
                if self.built["backend"] == "fa3":
                    assert flashinfer.utils.is_fa3_backend_supported(0, False, False, q.dtype, cache[0].dtype)
                assert given["fixed_split_size"] is None or self.built.get("use_tensor_cores", True)
                ends = flashinfer.get_seq_lens(starts, last, given["page_size"])
                cu_q = given.get("qo_indptr", torch.arange(len(q) + 1).int())
                layout = {"cu_q": cu_q, "ends": ends, "table": page_table(starts, pages), "sinks": sinks}
                return returned(*attend(*dequantised(q, *cache, given), given, **layout), given)

        return Batch

    class Planned:
        """A wrapper that keeps what it is built and planned with."""

        def __init__(self, *args, **options):
            assert bind(self.real.__init__, self, *args, **options)["backend"] != "auto"

        def plan(self, *args, **options):
            self.given = bind(self.real.plan, self, *args, **options)

    class Latent(Planned):
        real = flashinfer.BatchMLAPagedAttentionWrapper

        def run(self, **options):
            given, lists = self.given | bind(self.real.run, self, **options), self.given["metadata"]
            q, cache, width = given["query"], given["kv_cache"], given["head_dim_ckv"]
            contract = MLAInputContract(given["lse_mode"], q.dtype, given["output_scale"], given["scale_mode"])
            names = "out", "lse", "return_lse", "return_lse_base_on_e", "o_scale"
            contract.validate_run_options(
                **{name: given[name] for name in (*names, "ckv_scale", "ckv_scale_arr", "kpe_scale")}
            )
            assert (given["q_data_type"], given["kv_data_type"]) == (q.dtype, cache.dtype)
            assert (given["num_heads"], given["page_size"]) == (q.shape[1], cache.shape[1])
            latents, rotary = cache[:, :, None].float().split([width, given["head_dim_kpe"]], -1)
            v = latents * (given["ckv_scale"] or 1)
            k = torch.cat([v, rotary * (given["kpe_scale"] or 1)], -1)
            table = page_table(lists.kv_indptr, lists.kv_indices)
            layout = {"cu_q": lists.qo_indptr, "ends": lists.kv_len_arr, "table": table}
            scoring = {"scale": given["sm_scale"], "causal": given["causal"], "window": (-1, -1)}
            return returned(*reference(q, k, v, **scoring, **layout), given)

    class Sparse(Planned):
        real = flashinfer.BlockSparseAttentionWrapper

        def run(self, q, k, v, **options):
            given = self.given | bind(self.real.run, self, q, k, v, **options)
            starts, columns = given["indptr"], given["indices"]
            assert starts.dtype == columns.dtype == torch.int32 and given["R"] == given["C"] == 1
            assert q.shape == (given["M"], given["num_qo_heads"], given["head_dim"]) and not given["causal"]
            assert k.shape == (given["N"], given["num_kv_heads"], given["head_dim"]) and given["q_data_type"] == q.dtype
            visible = torch.zeros(len(q), len(k), dtype=torch.bool)
            visible[torch.arange(len(q)).repeat_interleave(starts.diff()), columns] = True
            return returned(*masked_attention(q, k, v, visible, given["sm_scale"], given["logits_soft_cap"]), given)

    prefill, sink = flashinfer.BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchAttentionWithAttentionSinkWrapper
    for name, replacement in {
        "single_prefill_with_kv_cache": single(flashinfer.single_prefill_with_kv_cache, own._single_prefill_reference),
        "BatchPrefillWithPagedKVCacheWrapper": batched(prefill, prefill.plan, "paged_kv_"),
        "BatchAttentionWithAttentionSinkWrapper": batched(sink, sink.plan, "paged_kv_"),
        "BatchMLAPagedAttentionWrapper": Latent,
        "BlockSparseAttentionWrapper": Sparse,
    }.items():
        patch.setattr(flashinfer, name, replacement)
    kernels = load(patch, "flashinfer_kernels")
    patch.setattr(kernels, "WORKSPACE_BYTES", 16)
    return {"fa2": kernels, "fa3": load(patch, "flashinfer_hopper")}


def test_routes_fit_the_signatures_and_match_the_references(monkeypatch):
    check(adapters(monkeypatch)["fa3"].every_route)


def test_routes_export(monkeypatch):
    check_exports(adapters(monkeypatch)["fa3"].every_route)


@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_the_library_reads_each_length_back_from_the_page_lists(monkeypatch, page_size):
    kernels, ends = adapters(monkeypatch)["fa2"], torch.tensor([0, 1, 4, 5, 0, 16])
    table = torch.arange(6 * 16).view(6, 16).int()
    starts, pages, last = kernels.page_lists(table, ends, page_size)
    assert kernels.flashinfer.get_seq_lens(starts, last, page_size).tolist() == ends.tolist()
    assert pages.tolist() == [page for b, end in enumerate(ends) for page in table[b, : -(-end // page_size)]]
