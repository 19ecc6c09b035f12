"""The options of docs/serving.md, through every command."""

import pytest
import torch
from conftest import exported, sample

import attnfuzz


@pytest.mark.parametrize(
    ("function", "features"),
    [
        ("every_descale", ["e4m3", "e5m2", "int8", "descale"]),
        ("chunked", ["chunk"]),
        ("steady", ["right-padding"]),
        ("spanned", ["spans", "mixed-causality"]),
        ("fp8_queries", ["coded-queries", "descale"]),
        ("fp8_weights", ["e4m3", "e5m2"]),
        ("latent", ["shared-kv", "value-dim", "strided"]),
        ("sparse", ["kv-indices"]),
        ("in_a_graph", ["graph-padding", "gaps", "nan-padding", "no-queries"]),
        ("lse_before_the_sink", ["sinks", "lse"]),
    ],
)
def test_correct_code_raises_no_alarm(cli, function, features):
    [backend] = cli.json("run", "-b", f"serving.py:{function}", "--cases", 600)["backends"]
    # Weights in fp8 leave so wide a bound that zeros would pass a fifth of the cases.
    least = 0.75 if function == "fp8_weights" else 0.85
    assert backend["passed"] > least * 600 and all(backend["exercised"][each] > 30 for each in features)


FAULTS = [
    ("swapped", "descale", "are swapped", "every_descale"),
    ("numpy_without_v_descale", "descale", "V's descale is ignored", "every_descale"),
    ("chunked_from_the_first_query", "chunk", "counted from the first query", "chunked"),
    ("span_end_excluded", "span", "leaves out its last key", "spanned"),
    ("first_flag", "causal", "the first one's causal flag", "spanned"),
    ("any_flag", "causal", "if one of them is", "spanned"),
    ("without_q_descale", "descale", "Q's descale is ignored", "fp8_queries"),
    ("fp8_weights_undeclared", "precision", 'declare precision="fp8-weights"', "fp8_weights"),
    ("latent_without_rope", "layout", "that V does not share", "latent"),
    ("sparse_by_first_row", "index-list", "the first row's index list", "sparse"),
    ("lse_before_the_sink_undeclared", "lse", "declare lse_without_sinks=True", "lse_before_the_sink"),
    ("leaves_out_unwritten", None, "holds NaN", "spanned"),
    ("wrong_in_four_splits", "gain", "It needs splits = 4, and passes with 1 and 2.", "chunked"),
]


@pytest.mark.parametrize(("function", "cause", "words", "correct"), FAULTS)
def test_a_fault_is_named_replayed_and_exported(cli, function, cause, words, correct):
    finding = cli.finding(f"serving.py:{function}", "--fail-fast")
    assert finding["cause"] == cause and words in finding["detail"], finding["detail"]
    both = ["--backend", f"serving.py:{function}", "--backend", f"serving.py:{correct}"]
    assert [each["passed"] for each in cli.json("replay", finding["reproducer"], *both, status=1)["backends"]] == [0, 1]
    if function in sample([row[0] for row in FAULTS], 3):
        assert f"AssertionError: {finding['tensor']} is" in exported(cli, finding["reproducer"]).stderr
        assert exported(cli, finding["reproducer"], "--backend", f"serving.py:{correct}").stdout == "ok\n"


def test_a_descale_that_is_two_percent_off_on_one_head_is_caught(cli):
    assert cli.finding("serving.py:slightly_off", "--fail-fast", "--dtypes", "f16", cases=20)["kind"] == "mismatch"


def test_an_accepted_fault_does_not_cover_a_value_of_a_parameter_that_used_to_pass(cli):
    cli("accept", cli.finding("serving.py:wrong_in_four_splits", "--fail-fast")["reproducer"], "--reason", "for now")
    cli.write("night.toml", 'cases = 100\ncorpus = "night"\n[[backend]]\nname = "serving.py:wrong_in_four_splits"')
    cli("campaign", "night.toml", "--seed", 0)
    cli("campaign", "night.toml", "--seed", 0, env={"SECOND": "1"}, status=1)


@pytest.mark.parametrize(
    ("function", "kind", "words", "batch"),
    [
        ("unsteady", "nondeterministic", "made again", 1),
        ("needs_a_batch", "batch-dependent", "run alone", 3),
        ("reads_padding", "batch-dependent", "", 1),
    ],
)
def test_one_bit_breaks_a_promise(cli, function, kind, words, batch):
    finding = cli.finding(f"serving.py:{function}", "--fail-fast")
    assert (finding["kind"], finding["shape"]["batch"]) == (kind, batch) and words in finding["detail"]
    assert finding["intermittent"] == (kind == "nondeterministic")
    cli("replay", finding["reproducer"], status=1)
    cli("replay", finding["reproducer"], "--backend", "serving.py:steady")
    assert "has other bits when" in exported(cli, finding["reproducer"]).stderr
    assert exported(cli, finding["reproducer"], "--backend", "serving.py:steady").stdout == "ok\n"


def test_probe_keeps_a_quantised_function_to_its_own_precision(cli):
    [probed] = cli.json("probe", "-b", "serving.py:every_descale")["backends"]
    assert 'kv_dtypes=["e4m3", "e5m2", "int8"]' in probed["decorator"] and '"f32-scores"' in probed["decorator"]


def test_a_plain_case_is_never_judged_as_a_quantised_one(cli):
    reproducer = cli.finding("plain.py:unscaled", "--fail-fast")["reproducer"]
    assert "takes only a quantised cache" in cli.error("replay", reproducer, "--backend", "serving.py:every_descale")


def test_out_is_guarded(cli):
    assert cli.finding("serving.py:writes_past_out", "--fail-fast")["kind"] == "out-of-bounds"


def test_a_padded_slot_that_is_written_is_a_finding(cli):
    finding = cli.finding("serving.py:fills_the_graph", "--fail-fast")
    assert finding["kind"] == "out-of-bounds" and "needs tokens past the last offset" in finding["detail"]
    assert "wrote to a padded slot" in exported(cli, finding["reproducer"]).stderr
    assert exported(cli, finding["reproducer"], "--backend", "serving.py:in_a_graph").stdout == "ok\n"


def test_a_promise_that_only_gradients_break_is_exported(cli):
    finding = cli.finding("serving.py:unsteady_gradients", "--fail-fast")
    assert "dV has other bits" in finding["detail"]
    assert "has other bits when" in exported(cli, finding["reproducer"]).stderr


def test_only_what_is_promised_is_held_to_but_reruns_are_told(cli):
    cli("run", "-b", "serving.py:needs_a_batch_unpromised", "--cases", 200)
    assert "reruns gave other bits" in cli("run", "-b", "serving.py:unsteady_unpromised", "--cases", 3000).stdout
    assert "gave the same bits" in cli("run", "-b", "serving.py:sparse", "--cases", 50).stdout


def test_probe_measures_the_conventions_of_serving(cli):
    decode, other = cli.json("probe", "-b", "decode", "-b", "serving.py:lse_before_the_sink_undeclared")["backends"]
    measured = [decode[each] for each in ("descale", "chunk_origin", "span_end", "index_minus_one", "sink_in_lse")]
    assert measured == ["multiplies", "key 0", "included", "no key", "counted"]
    assert "lse_without_sinks=True" in other["decorator"]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize("shape", [(1,), (2, 3), (2, 3, 40)])
def test_a_quantised_capture(dtype, shape):
    torch.manual_seed(0)
    q = torch.randn(2, 3, 40, 32, dtype=torch.float16)
    k, v = (torch.randn(2, 3, 40, 32).mul(30).clamp(-127, 127).to(dtype) for _ in "kv")
    descales = {name: 0.02 + 0.03 * torch.rand(shape) for name in ("k_descale", "v_descale")}

    def output(of_k, of_v):
        wide = (x.float() * by.view(*shape, *[1] * (4 - len(shape))) for x, by in ((k, of_k), (v, of_v)))
        return torch.nn.functional.scaled_dot_product_attention(q.float(), *wide, is_causal=True).half()

    attnfuzz.assert_attention(output(*descales.values()), q, k, v, causal=True, **descales)
    with pytest.raises(AssertionError, match="are swapped"):
        attnfuzz.assert_attention(output(*reversed(descales.values())), q, k, v, causal=True, **descales)
    with pytest.raises(ValueError, match="store `k_descale` and `v_descale`"):
        attnfuzz.assert_attention(output(*descales.values()), q, k, v, causal=True)


def test_a_chunked_capture():
    torch.manual_seed(0)
    (q, k, v), at = torch.randn(3, 1, 2, 50, 16), torch.arange(50)
    seen = (at[:, None] >= at) & (at[:, None] // 16 == at // 16)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)
    attnfuzz.assert_attention(out, q, k, v, causal=True, chunk=16)
    with pytest.raises(AssertionError, match="20 behaves as 16"):
        attnfuzz.assert_attention(out, q, k, v, causal=True, chunk=20)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("quantised", [False, True])
def test_a_capture_as_an_engine_dumps_it(paged, quantised):
    torch.manual_seed(0)
    q_lens, kv_lens, table = [5, 0, 1], [21, 4, 9], torch.tensor([[4, 1, 6], [0, -1, -1], [3, 2, -1]])
    q, codes = torch.randn(6, 4, 16).half(), torch.randn(2, 7, 8, 2, 16).to(torch.float8_e4m3fn)
    descales = 0.5 + torch.rand(2, 7, 8, 2)
    cache = codes.float() * descales[..., None] if quantised else codes.half()
    slots = [(8 * pages[:, None] + torch.arange(8)).flatten()[:keys] for pages, keys in zip(table, kv_lens)]

    def attend(mask):
        results = []
        for rows, own in zip(q.float().split(q_lens), slots):
            k, v = cache.float().flatten(1, 2)[:, own].repeat_interleave(2, 2).transpose(1, 2)
            scores = (rows.transpose(0, 1) @ k.mT / 4).masked_fill(~mask(len(rows), len(own)), -torch.inf)
            results.append(((scores.softmax(-1) @ v).transpose(0, 1).half(), scores.logsumexp(-1).T))
        return map(torch.cat, zip(*results))

    def stored(x):
        return x if paged else x.flatten(1, 2)[:, torch.cat(slots)]

    given = {"cu_seqlens_q": [0, 5, 5, 6], "causal": True, "align": "bottom-right"}
    given |= {"block_table": table, "kv_end": kv_lens} if paged else {"cu_seqlens_k": [0, 21, 25, 34]}
    given |= dict(zip(["k_descale", "v_descale"], stored(descales))) if quantised else {}
    k, v = stored(codes.view(torch.uint8)).view(codes.dtype) if quantised else stored(cache)
    out, lse = attend(lambda rows, keys: torch.ones(rows, keys).tril(keys - rows).bool())
    attnfuzz.assert_attention(out, q, k, v, lse=lse.T, **given)
    out, _ = attend(lambda rows, keys: torch.ones(rows, keys).tril().bool())
    with pytest.raises(AssertionError, match="offset"):
        attnfuzz.assert_attention(out, q, k, v, **given)
    with pytest.raises(ValueError, match="sequences have 7 tokens"):
        attnfuzz.assert_attention(out, q, k, v, **given | {"cu_seqlens_q": [0, 5, 5, 7]})


def test_a_capture_with_spans_and_a_flag_for_each_sequence():
    torch.manual_seed(0)
    (q, k, v), seen = torch.randn(3, 2, 2, 30, 16), torch.ones(2, 1, 30, 30).bool()
    seen[0] = seen[0].tril()
    seen[0, :, 4:13, 4:13] = True
    out, flags = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen), torch.tensor([True, False])
    attnfuzz.assert_attention(out, q, k, v, causal_per_sequence=flags, spans=torch.tensor([[[4, 12]], [[-1, -1]]]))
    with pytest.raises(AssertionError, match="leaves out its last key"):
        attnfuzz.assert_attention(out, q, k, v, causal_per_sequence=flags, spans=torch.tensor([[[4, 13]], [[0, 0]]]))


def test_a_capture_of_sparse_latent_attention_with_fp8_queries_and_gaps():
    torch.manual_seed(0)
    q, cache = torch.randn(9, 4, 24).to(torch.float8_e4m3fn), torch.randn(70, 1, 24).to(torch.float8_e4m3fn)
    lists = torch.stack([torch.randperm(30)[:8] for _ in range(9)]).int()
    lists[:, 5] = -1
    given = {"cu_seqlens_q": [0, 4, 8], "q_end": [3, 4], "cu_seqlens_k": [0, 35, 70], "kv_end": [30, 32]}
    given |= {"q_descale": torch.tensor([[0.5], [2.0]]), "k_descale": 1.5, "v_descale": 1.5, "kv_indices": lists}

    def output(lists):
        second = torch.arange(9) >= 4
        keys = 1.5 * cache.float()[lists.clamp(min=0) + 35 * second[:, None], 0]
        scores = (q.float() * torch.where(second, 2, 0.5)[:, None, None]) @ keys.mT / 24**0.5
        return (scores.masked_fill(lists[:, None] < 0, -torch.inf).softmax(-1) @ keys[..., :16]).bfloat16()

    attnfuzz.assert_attention(output(lists), q, cache, cache[..., :16], **given)
    with pytest.raises(AssertionError, match="-1 is read as key 0"):
        attnfuzz.assert_attention(output(lists.clamp(min=0)), q, cache, cache[..., :16], **given)
    with pytest.raises(ValueError, match="twice"):
        attnfuzz.assert_attention(output(lists), q, cache, cache[..., :16], **given | {"kv_indices": lists * 0})
