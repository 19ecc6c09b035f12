"""A model's config.json is read rightly, or refused with the cause."""

import json
import math
import os
import subprocess
import sys
from unittest import mock

import pytest

from attnfuzz import model_config
from attnfuzz.model_config import Refused, Shape

PLAIN = {"num_attention_heads": 8, "hidden_size": 512}
GEMMA = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16, "num_key_value_heads": 8}
QWEN = {"model_type": "qwen3", "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
YARN = {"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}


@pytest.fixture(autouse=True)
def environment():
    """Reading switches the hub off for the process, which other tests must not inherit."""
    with mock.patch.dict(os.environ):
        yield


def read(config):
    return model_config.read(json.dumps(config))


def shape(q_heads, kv_heads, head_dim, value_dim=None, window=None, softcap=None, scale=None):
    scale = scale and pytest.approx(scale, rel=1e-5)
    return Shape(q_heads, kv_heads, head_dim, value_dim or head_dim, window, softcap, scale)


def run(text, *flags, cwd=None):
    """`main()` in a process of its own. With `-S` that has no transformers."""
    command = [sys.executable, "-B", *flags, "-c", f"import runpy; runpy.run_path({model_config.__file__!r})['main']()"]
    return subprocess.run(command, input=text, capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 1232, "sliding_window": 38},
            shape(14, 2, 88, window=38),
        ),
        (PLAIN | {"kv_channels": 128, "multi_query_attention": True, "multi_query_group_num": 2}, shape(8, 2, 128)),
        (PLAIN | {"multi_query_attention": False, "multi_query_group_num": 1}, shape(8, 8, 64)),
        ({"n_head": 8, "n_embd": 512, "multi_query": True}, shape(8, 1, 64)),
        (PLAIN | {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 2}, shape(8, 2, 64)),
        (PLAIN | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}, shape(8, 8, 192, 128)),
        (PLAIN | {"sliding_window": 38, "use_sliding_window": False}, shape(8, 8, 64)),
        (PLAIN | {"attn_logit_softcapping": 50, "query_pre_attn_scalar": 16}, shape(8, 8, 64, softcap=50, scale=0.25)),
        (PLAIN | {"query_pre_attn_scalar": 64}, shape(8, 8, 64)),
        (PLAIN | {"text_config": None}, shape(8, 8, 64)),
        ({"text_config": PLAIN}, shape(8, 8, 64)),
    ],
)
def test_a_file_with_no_model_type_is_read_as_written(config, expected):
    assert read(config) == [expected]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gemma3", "text_config": GEMMA}, [shape(16, 8, 256, window=4096), shape(16, 8, 256)]),
        ({"model_type": "gemma4_text"}, [shape(8, 4, 256, window=512, scale=1), shape(8, 4, 512, scale=1)]),
        ({"model_type": "falcon"}, [shape(71, 1, 64)]),
        ({"model_type": "dbrx", "d_model": 6144, "n_heads": 48, "attn_config": {"kv_n_heads": 8}}, [shape(48, 8, 128)]),
        ({"model_type": "t5", "d_kv": 32}, [shape(8, 8, 32, scale=1)]),
        ({"model_type": "bart", "decoder_attention_heads": 8}, [shape(8, 8, 128)]),
        ({"model_type": "granite", "attention_multiplier": 0.25}, [shape(32, 32, 128, scale=0.25)]),
        ({"model_type": "zamba2"}, [shape(32, 32, 160, scale=80**-0.5)]),
        ({"model_type": "modernbert"}, [shape(12, 12, 64), shape(12, 12, 64, window=65)]),
        (
            {"model_type": "deepseek_v3", "max_position_embeddings": 163840, "rope_scaling": YARN},
            [shape(128, 128, 192, 128, scale=0.135234)],
        ),
    ],
)
def test_a_known_model_has_its_own_defaults_and_ways(config, expected):
    assert read(config) == expected


@pytest.mark.parametrize("outer", ["internvl_chat", "internvl", None])
@pytest.mark.parametrize("section", ["llm_config", "language_config"])
def test_a_nested_language_model_is_found_and_completed(outer, section):
    assert read({"model_type": outer, "vision_config": {}, section: QWEN}) == [shape(16, 8, 128)]


def test_a_language_model_two_levels_down_is_found():
    config = {"model_type": "qwen2_5_omni", "thinker_config": {"text_config": PLAIN | {"num_key_value_heads": 2}}}
    assert read(config) == [shape(8, 2, 64)]


def test_a_flat_file_outranks_the_defaults_of_the_nested_model():
    assert read({"model_type": "llava", "hidden_size": 5120, "num_attention_heads": 40}) == [shape(40, 40, 128)]


def test_lists_give_each_distinct_layer_once():
    config = {"head_dim": 64, "num_query_heads": [12, 12, 16], "num_kv_heads": [3, 3, 4], "num_gqa_groups": 4}
    assert read(config) == [shape(12, 3, 64), shape(16, 4, 64)]


@pytest.mark.parametrize("odd", [math.inf, -math.inf, math.nan, {"__float__": "Infinity"}])
def test_infinity_and_nan_beside_the_sizes_do_no_harm(odd):
    extras = dict.fromkeys(["max_position_embeddings", "sliding_window", "attn_logit_softcapping"], odd)
    assert read(QWEN | extras | {"time_step_limit": [0, odd]}) == [shape(16, 8, 128)]


def test_an_unknown_model_is_read_only_where_the_file_settles_it():
    unknown = PLAIN | {"model_type": "unheard_of"}
    assert read(unknown | {"head_dim": 32, "num_key_value_heads": 2}) == [shape(8, 2, 32)]
    assert read(unknown | {"transformers_version": "4.40.0"}) == [shape(8, 8, 64)]
    for config in (unknown, {"model_type": "unheard_of", "transformers_version": "4.40.0", "text_config": PLAIN}):
        with pytest.raises(Refused, match="does not know the defaults of 'unheard_of'"):
            read(config)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([PLAIN], "not a JSON object"),
        ({}, "no `num_attention_heads`"),
        ({"num_attention_heads": 8}, "neither `head_dim` nor `hidden_size`"),
        (PLAIN | {"num_key_value_heads": 3}, "not a multiple of its 3 KV heads"),
        (PLAIN | {"hidden_size": 100}, "not a multiple of its 8 heads"),
        (PLAIN | {"hidden_size": 65536}, "head size comes to 8192"),
        (PLAIN | {"n_local_heads": 2}, "`n_local_heads` may set"),
        (PLAIN | {"use_gqa": True}, "`use_gqa` may set"),
        (PLAIN | {"block_configs": [{"attention": {"n_heads_in_group": 8}}]}, "n_heads_in_group` may set"),
        (PLAIN | {"layer_types": [1]}, "malformed"),
        ({"model_type": "llama", "n_head": 8}, "disagree"),
        ({"model_type": "llama", "num_attention_heads": "8"}, "num_attention_heads"),
        ({"model_type": "qwen3", "num_hidden_layers": 10**12}, "`num_hidden_layers` is over"),
        ({"model_type": ["llama"]}, "not a string"),
        ({"model_type": "mamba2"}, "no attention"),
        (PLAIN | {"layer_types": ["linear_attention"]}, "no attention"),
        ({"head_dim": 64, "num_heads": list(range(1, 10))}, "9 attention shapes"),
    ],
)
def test_a_refusal_names_its_cause(config, cause):
    with pytest.raises(Refused, match=cause):
        read(config)


@pytest.mark.parametrize("key", ["num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim"])
def test_a_size_is_a_whole_number_from_1_to_4096(key):
    for value in ["8", 8.5, True, [], [[8]], {}, 0, -8, 4097, math.inf, math.nan]:
        with pytest.raises(Refused):
            read(PLAIN | {key: value})


@pytest.mark.parametrize("text", [b"", b"{", b"\xff\xff\xff", b"[" * 100_000], ids=["empty", "cut", "binary", "deep"])
def test_what_is_not_json_is_refused(text):
    with pytest.raises(Refused, match="JSON"):
        model_config.read(text)


def test_without_transformers_a_file_that_states_its_shapes_is_printed():
    printed = json.loads(run(json.dumps(QWEN | {"head_dim": 128}), "-S", "-E").stdout)
    sizes = {"q_heads": 16, "kv_heads": 8, "head_dim": 128, "value_dim": 128}
    assert printed == [sizes | {"window": None, "softcap": None, "scale": None}]


def test_without_transformers_a_file_that_leans_on_defaults_is_refused_in_one_line():
    result = run(json.dumps({"model_type": "gemma3", "text_config": GEMMA}), "-S", "-E")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert "install transformers, or write `head_dim` and `num_key_value_heads`" in line


def test_a_file_with_no_model_type_does_not_wait_for_transformers():
    result = run(json.dumps(PLAIN), "-X", "importtime")
    assert result.returncode == 0
    assert " transformers" not in result.stderr


def test_auto_map_runs_no_code(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"auto_map": {"AutoConfig": "custom.Config"}, "_name_or_path": str(tmp_path), "trust_remote_code": True}
    config = remote | {"model_type": "custom", "llm_config": QWEN | remote}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = run(json.dumps(config), cwd=tmp_path)
    assert json.loads(result.stdout.splitlines()[-1])[0]["head_dim"] == 128
    assert not (tmp_path / "ran").exists()
