"""`watch` on real language models, with faults where ports really have them."""

import contextlib
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from conftest import RUNS_SLOW_TESTS
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import attnfuzz

LLAMA, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2" if RUNS_SLOW_TESTS else "distilbert/distilgpt2"


@pytest.fixture(autouse=True)
def reports_go_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Subject:
    """A model in bf16, and a batch that is padded on the left."""

    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        if not RUNS_SLOW_TESTS:
            self.model.config.num_hidden_layers = 6
        for module in self.model.modules():
            # On some CPUs bf16 is ten times slower in GPT-2's own layout.
            if isinstance(module, transformers.Conv1D):
                module.weight.data = module.weight.data.T.contiguous().T
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        self.inputs = tokenizer(
            ["The quick brown fox jumps over the lazy dog", "Hello"], padding=True, return_tensors="pt"
        )
        self.source = sys.modules[type(self.model).__module__]
        self.attention = [each for each in self.model.modules() if type(each).__name__.endswith("Attention")]

    def watched(self, implementation, fault=None, **options):
        self.model.set_attn_implementation(implementation)
        with fault or contextlib.nullcontext(), attnfuzz.watch(self.model) as calls:
            self.model.generate(**self.inputs, max_new_tokens=3, min_new_tokens=3, do_sample=False, **options)
        return calls

    @contextlib.contextmanager
    def inside_the_kernel(self, change):
        def faulty(attend):
            def call(module, q, k, v, mask, **options):
                given = {"query": q, "key": k, "value": v, "attention_mask": mask, **options}
                return attend(module, **given | change(module.layer_idx, given))

            return call

        kernels = transformers.AttentionInterface._global_mapping
        with (
            mock.patch.dict(kernels, sdpa=faulty(kernels["sdpa"])),
            mock.patch.object(self.source, "eager_attention_forward", faulty(self.source.eager_attention_forward)),
        ):
            yield


@pytest.fixture(scope="module")
def subjects():
    return {name: Subject(name) for name in (LLAMA, GPT2)}


def scale_of_the_module(subject):
    return mock.patch.object(subject.attention[4], "scaling", 1.03 * subject.attention[4].scaling)


def scale_in_the_kernel(subject):
    return subject.inside_the_kernel(lambda layer, given: {"scaling": 1.03 * given["scaling"]} if layer == 4 else {})


def rolled_heads(subject):
    return subject.inside_the_kernel(lambda layer, it: {x: it[x].roll(int(layer == 4), 1) for x in ("key", "value")})


def mask_dropped_in_decoding(subject):
    build = subject.source.create_causal_mask
    faulty = lambda **it: build(**it | ({} if it["inputs_embeds"].shape[1] > 1 else {"attention_mask": None}))  # noqa: E731
    return mock.patch.object(subject.source, "create_causal_mask", faulty)


def unused_slots_visible(subject):
    def faulty(attention_mask, cache, **_):
        if attention_mask.shape[2] == 1:
            attention_mask[..., int(cache.get_seq_length()) + 1 :] = attention_mask.dtype == torch.bool
        return attention_mask

    return mock.patch.object(subject.source, "create_causal_mask", faulty)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name", [LLAMA, GPT2])
def test_each_fault_is_placed_and_named(subjects, name, implementation):
    subject = subjects[name]
    subject.watched(implementation, cache_implementation="static").assert_right()
    for fault, place, cause, words in [
        (scale_of_the_module, (0, 4), "scale", "behaves as 0.128"),
        (scale_in_the_kernel, (0, 4), "scale", "1.03 times"),
        (rolled_heads, (0, 4), "heads", "wrong KV heads"),
        (mask_dropped_in_decoding, (1, 0), "padding", "adding gets weight"),
        (unused_slots_visible, (1, 0), "padding", "Unused"),
    ]:
        options = {"cache_implementation": "static"} if fault is unused_slots_visible else {}
        calls = subject.watched(implementation, fault(subject), **options)
        first = calls.first_wrong
        assert ((first.step, first.layer), first.cause) == (place, cause) and words in first.detail, fault
        assert cause == "padding" or {call.layer for call in calls.wrong} == {4}
        checked = subprocess.run(first.command, shell=True, cwd="/", capture_output=True, text=True)
        assert checked.returncode == 1 and f"({cause})" in checked.stdout, checked
    assert "Unused" in calls.report.read_text() and " .X" in str(calls)
    with pytest.raises(AssertionError, match="first in layer 0"):
        calls.assert_right()


def test_a_decoding_loop_that_forgets_its_mask_is_caught(subjects):
    model, inputs = subjects[LLAMA].model, subjects[LLAMA].inputs
    with attnfuzz.watch(model, layers=[2]) as calls, torch.no_grad():
        model(inputs.input_ids[:, -1:], None, None, model(**inputs).cache)
    assert [(call.step, call.layer, call.cause) for call in calls] == [(0, 2, None), (1, 2, "padding")]


@pytest.mark.parametrize("name", [LLAMA, GPT2])
def test_eager_and_sdpa_agree_until_one_has_a_fault(subjects, name):
    subject = subjects[name]
    eager = subject.watched("eager")
    record = attnfuzz.compare(eager, subject.watched("sdpa", cache_implementation="static"))
    assert len(record["points"]) >= 6 and 0 < record["points"][-1]["q"] < 0.1
    with pytest.raises(AssertionError, match=r"(?s)in layer 4 .*step 0, inside attention.*wrong\s+KV\s+heads"):
        attnfuzz.compare(eager, subject.watched("sdpa", rolled_heads(subject)))


def test_a_fault_before_attention_is_placed_and_named(subjects):
    subject = subjects[LLAMA]
    right, rotate, rotary = subject.watched("eager"), subject.source.rotate_half, subject.model.model.rotary_emb
    project = subject.attention[3].v_proj
    for fault, words in [
        (mock.patch.object(subject.source, "rotate_half", lambda x: -rotate(x)), "layer 0 .* in its Q and K.*flipped"),
        (mock.patch.object(rotary, "inv_freq", rotary.inv_freq**0.8), "layer 0 .* other frequencies"),
        (mock.patch.object(project, "weight", torch.nn.Parameter(1.25 * project.weight)), "layer 3 .* its V.* 1.2"),
    ]:
        calls = subject.watched("sdpa", fault)
        calls.assert_right()
        with pytest.raises(AssertionError, match=f"(?s){words}"):
            attnfuzz.compare(right, calls)


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "granite", "recurrent_gemma"])
def test_a_models_own_window_scale_and_sinks_raise_no_alarm(kind):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 64, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | ({} if kind == "granite" else {"sliding_window": 4}))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tokens, real = torch.randint(3, 64, (2, 7)), torch.arange(7) >= torch.tensor([[0], [3]])
    with attnfuzz.watch(model) as calls:
        model.generate(tokens, attention_mask=real, max_new_tokens=3, min_new_tokens=3)
        model(tokens, attention_mask=real.flip(1))
    calls.assert_right()
    assert not calls.record["watched"]["remarks"]
    if kind == "mistral":
        wider = lambda window: lambda batch, head, row, key: key >= row - window  # noqa: E731
        with mock.patch("transformers.masking_utils.sliding_window_overlay", wider), attnfuzz.watch(model) as calls:
            model(tokens)
        assert calls.first_wrong.cause == "window"
    if kind == "gemma2":
        model.model.layers[1].self_attn.attn_logit_softcapping = None
        with attnfuzz.watch(model) as calls:
            model(tokens)
        assert (calls.first_wrong.layer, calls.first_wrong.cause) == (1, "softcap")
    if kind == "granite":
        model.set_attn_implementation("sdpa")
        model.model.layers[1].self_attn.is_causal = False
        with attnfuzz.watch(model) as calls:
            model(tokens)
        assert (calls.first_wrong.layer, calls.first_wrong.cause) == (1, "causal")
