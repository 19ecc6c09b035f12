"""The attention shapes of a model's layers, read from its Hugging Face `config.json` or refused with the cause.

A file may leave out whatever is its model's default, so transformers completes it where it knows the `model_type`.
"""

import json
import math
import os
import re
import sys
import warnings
from typing import Any, NamedTuple

Settings = dict[str, Any]

MAX_SIZE, MAX_SHAPES = 4096, 8

names = str.split

# Each list holds the names that models give to one thing, the usual name first.
SECTIONS = names("text_config llm_config language_config language_model_config lm_config thinker_config vlm_config")
SECTIONS += names("decoder decoder_config")
Q_HEADS = names("num_attention_heads n_head n_heads num_heads attention_heads num_query_heads")
DECODER_HEADS = names("decoder_attention_heads decoder_num_attention_heads num_decoder_attention_heads")
KV_HEADS = names("num_key_value_heads num_kv_heads n_kv_heads kv_n_heads n_head_kv num_query_groups")
KV_HEADS += names("multi_query_group_num num_attention_groups decoder_num_key_value_heads")
HEAD_DIM = names("head_dim d_kv kv_channels attention_head_dim attention_head_size d_head dim_head head_size")
LATENT = names("qk_nope_head_dim qk_rope_head_dim qk_head_dim")
WIDTH = names("hidden_size n_embd d_model dim")
SIZES = [*Q_HEADS, *DECODER_HEADS, *KV_HEADS, *HEAD_DIM, *LATENT, *WIDTH, "v_head_dim"]
WINDOW = names("sliding_window sliding_window_size attention_window_size")
LAYERS = names("num_hidden_layers n_layer n_layers num_layers")
LAYER_KINDS = names("layer_types layers_block_type attention_layers block_types")

# Keys outside those lists that would make our answer a guess, and their lookalikes from other parts of a model.
SETS_SIZES = re.compile(
    r"(^|_)n?heads?_?(dim|size|width|ratio|num|count)|(^|_)(n?heads|nhead|(n|num|d|dim|kv|per)_head)($|_)"
    r"|^(q|k|v|qk|kv|key|value|attn|attention)_(dim|size|channels)$|^d_(k|v|qk)$"
)
SETS_GROUPS = re.compile(r"gqa|mqa|(multi|group|grouped)_?query|query_group|(^|_)kv(_|$)|key_value")
OTHER_PART = re.compile(r"mamba|ssm|linear|index|ngram|encoder|cross|vis|audio|resampler|prediction|mtp|medusa|cache")

NO_ATTENTION_MODEL = re.compile(r"^(falcon_)?mamba\d?$|rwkv|xlstm|retnet|delta_?net|^(gla|hgrn\d?|fnet)$")
NO_ATTENTION_LAYER = re.compile(r"linear|mamba|conv|recurrent|^moe$|^mlp$")
UNSCALED_MODEL = re.compile(
    r"^((long|u?m)?t5|switch_transformers|udop|pop2piano|pix2struct_text_model|gpt_neo|dia_decoder)$"
    r"|^(gemma3n|gemma4|diffusion_gemma|embedding_gemma2)(_unified)?_(text|vision)$"
)

WRITE_THEM = "write `num_attention_heads`, `num_key_value_heads` and `head_dim` in a file with no `model_type`"


class Refused(Exception):
    """The cause and the next step, in one line."""


class Shape(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    softcap: float | None
    scale: float | None


def main() -> None:
    try:
        print(json.dumps([shape._asdict() for shape in read(sys.stdin.buffer.read())], allow_nan=False))
    except Refused as refusal:
        sys.exit(" ".join(str(refusal).split()))


def read(text: bytes | str) -> list[Shape]:
    """The distinct shapes, in the order of the layers."""
    try:
        config = json.loads(text, object_hook=tidied)
    except (ValueError, RecursionError) as error:
        raise Refused(f"it cannot be read as JSON ({error}); name a model's config.json") from None
    if not isinstance(config, dict):
        raise Refused("it is not a JSON object; name a model's config.json")
    try:
        shapes = list(dict.fromkeys(map(shape_of, attention_layers(language_model(config)))))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Refused(f"one of its attention settings is malformed ({error}); correct it, or {WRITE_THEM}") from None
    if not shapes:
        raise Refused("it has no attention layers; list another model")
    if len(shapes) > MAX_SHAPES:
        raise Refused(f"its layers have {len(shapes)} attention shapes, over {MAX_SHAPES}; for one, {WRITE_THEM}")
    return shapes


def tidied(entries: Settings) -> Any:
    """A JSON object without the values that transformers would reject or spend minutes on."""
    if list(entries) == ["__float__"]:  # How transformers writes Infinity and NaN.
        return float(str(entries["__float__"]))
    for key, value in list(entries.items()):
        not_finite = isinstance(value, float) and not math.isfinite(value)
        if not_finite and key in (*WINDOW, "attn_logit_softcapping"):
            entries[key] = None
        elif (not_finite and key not in SIZES) or (key in SECTIONS and not value) or key == "num_labels":
            del entries[key]
        elif re.fullmatch(r"(n|num)_\w*layers?", key) and isinstance(value, int) and value > MAX_SIZE:
            raise Refused(f"its `{key}` is over {MAX_SIZE}; correct it")
    return entries


def language_model(config: Settings, doubt: str = "") -> Settings:
    """The language model's settings, with its defaults. `doubt` says why an enclosing model's are unknown."""
    section = next((name for name in SECTIONS if isinstance(config.get(name), dict)), None)
    if config.get("model_type"):
        completed = complete(config, section)
        if isinstance(completed, dict):
            return completed
        doubt = completed
    if section:
        return language_model(config[section], doubt)
    # transformers saves every setting beside its version, but trims those of a nested model.
    saved_whole = "transformers_version" in config
    groups_stated = any(key in config for key in [*KV_HEADS, "multi_query", "multi_query_attention"])
    stated = all(key in config for key in LATENT[:2]) or (groups_stated and any(key in config for key in HEAD_DIM))
    if doubt and not (saved_whole or stated or NO_ATTENTION_MODEL.search(str(config.get("model_type")))):
        raise Refused(f"{doubt}, or write `head_dim` and `num_key_value_heads` in the file")
    return config


def complete(config: Settings, section: str | None) -> Settings | str:
    """The language model's settings as transformers has them, or why it has none."""
    kind = config["model_type"]
    if not isinstance(kind, str):
        raise Refused("its `model_type` is not a string; correct or remove it")
    # Some config classes would fetch a backbone's config from the hub.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    os.environ["TRANSFORMERS_VERBOSITY"] = "critical"
    try:
        from transformers import CONFIG_MAPPING
    except Exception:  # noqa: BLE001 - a broken installation may raise anything
        return f"the defaults of {kind!r} are unknown without transformers; install transformers"
    if kind not in CONFIG_MAPPING:
        return f"transformers does not know the defaults of {kind!r}; install a transformers that does"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The library's own class, so `auto_map` is mere data. It may change what it is given: hence the copy.
            model = outer = CONFIG_MAPPING[kind](**json.loads(json.dumps(config)))
            if section and not hasattr(getattr(outer, section, None), "to_dict"):
                return f"transformers has no defaults for the `{section}` of {kind!r}; give that a known `model_type`"
            while inner := [part for name in SECTIONS if hasattr(part := getattr(model, name, None), "to_dict")]:
                model = inner[0]
            if model is not outer and not section and any(key in config for key in Q_HEADS):
                # An older, flat file. The nested model would hold defaults in place of what the file says.
                model = type(model)(**{key: value for key, value in config.items() if key != "model_type"})
            settings: Settings = model.to_dict()
            for synonyms in (Q_HEADS + DECODER_HEADS, KV_HEADS, HEAD_DIM, WIDTH, LAYERS, LAYER_KINDS):
                if not any(key in settings for key in synonyms):  # It may be a property, or have yet another name.
                    found = [key for key in synonyms if hasattr(model, key)]
                    settings |= {key: getattr(model, key) for key in found[:1]}
            widths = [key for key in WIDTH if key in settings]
            is_overruled = any(config[key] != settings[widths[0]] for key in widths[1:] if key in config)
            if is_overruled and widths[0] not in config and model is outer:
                return f"transformers reads the width of {kind!r} from `{widths[0]}`; write it there"
            return settings
    except Exception as error:  # noqa: BLE001 - each class checks its input in its own way
        return f"transformers rejects it as {kind!r} ({str(error)[:300]}); correct that"


def attention_layers(model: Settings) -> list[Settings]:
    """The settings of each layer that has attention, with `sliding` and `index` added."""
    if NO_ATTENTION_MODEL.search(str(model.get("model_type"))):
        return []
    model = model | (model.get("attn_config") or {}) | {"model_type": model.get("model_type")}
    kinds: Any = next((model[key] for key in LAYER_KINDS if model.get(key)), [])
    if not isinstance(kinds, list | tuple):
        raise Refused("its `layer_types` is not a list; correct it")
    model |= {key: model.pop(f"{key}_per_layer") for key in SIZES if model.get(f"{key}_per_layer")}
    lists = {key: model[key] for key in SIZES + WINDOW if isinstance(model.get(key), list)}
    if any(key in lists for key in Q_HEADS) and not any(model.get(key) for key in HEAD_DIM):
        raise Refused(f"it has a list of head counts but no `head_dim`; add it, or {WRITE_THEM}")
    overrides = {int(index): changes for index, changes in (model.pop("per_layer_config", None) or {}).items()}
    depth = next((model[key] for key in LAYERS if isinstance(model.get(key), int)), 1)
    depth = max(1, depth, len(kinds), *map(len, lists.values()))
    if depth > MAX_SIZE:
        raise Refused(f"it lists over {MAX_SIZE} layers; correct it")
    layers = []
    for index in range(depth):
        kind = kinds[index % len(kinds)] if kinds else None
        if kind and NO_ATTENTION_LAYER.search(kind):
            continue
        layer = model | {key: values[index] for key, values in lists.items()} | overrides.get(index, {})
        # A bare "attention" is RecurrentGemma's, which has a window.
        sliding = kind is None or bool(re.search("sliding|local|compressed|^attention$", kind))
        for key in SIZES:
            if (for_sliding := layer.pop(f"swa_{key}", None)) is not None and sliding:
                layer[key] = for_sliding
        layers.append(layer | {"sliding": sliding, "index": index})
    return [layer | unwritten(layer) for layer in layers]


def unwritten(layer: Settings) -> Settings:
    """What a model's code does although the usual keys do not say so, put in those keys."""
    kind = str(layer.get("model_type"))
    match kind:
        case "zamba" | "zamba2":  # Attention reads two hidden states side by side, but is scaled as for one.
            scale = (layer["attention_head_dim"] / 2) ** -0.5
            return {"softmax_scale": scale, "kv_channels": None, "num_query_groups": None}
        case "inkling_text":
            return {"softmax_scale": 1 / layer["head_dim"]}
        case "deberta" | "deberta-v2":
            terms = 1 + len(layer.get("pos_att_type") or [])
            return {"query_pre_attn_scalar": terms * layer["hidden_size"] / layer["num_attention_heads"]}
        case "mobilebert":
            return {"hidden_size": layer["true_hidden_size"]}
        case "mimo_v2_flash" if layer["sliding"] and "hybrid_layer_pattern" not in layer:
            return {"num_key_value_heads": 2 * layer["num_key_value_heads"]}
        case "deepseek_v4":
            return {"num_key_value_heads": 1}
        # The rest write their window under another name, as a radius, or as a width on both sides of the row.
        case "embedding_gemma2_text" | "neomme" | "ultrabert" | "openai_privacy_filter" if layer["sliding_window"]:
            return {"sliding_window": layer["sliding_window"] + 1}
        case "gpt_neo":
            return {"sliding_window": layer["window_size"]}
        case "modernbert":
            return {"sliding_window": layer["local_attention"] // 2 + 1}
        case "longformer":
            width = layer["attention_window"]
            return {"sliding_window": (width[layer["index"]] if isinstance(width, list) else width) // 2 + 1}
    if kind.startswith(("gemma3", "gemma4")) and layer.get("use_bidirectional_attention") in (True, "all"):
        return {"sliding_window": layer["sliding_window"] // 2 + 1}
    return {}


def shape_of(layer: Settings) -> Shape:
    q_heads = size(layer, Q_HEADS) or size(layer, DECODER_HEADS)
    if q_heads is None:
        raise Refused(f"it has no `num_attention_heads`; if the model has attention, {WRITE_THEM}")
    kv_heads = kv_heads_of(layer, q_heads)
    if key := next((key for key in strange_keys(layer) if sets_shape(key, kv_heads is not None)), None):
        raise Refused(
            f"its `{key[:80]}` may set heads or their sizes in a way unknown here; remove it, or {WRITE_THEM}"
        )
    kv_heads = kv_heads or q_heads
    if q_heads % kv_heads:
        raise Refused(f"its {q_heads} query heads are not a multiple of its {kv_heads} KV heads; correct one of them")
    head_dim = head_dim_of(layer, q_heads)
    if not 1 <= head_dim <= MAX_SIZE:
        raise Refused(f"its head size comes to {head_dim}; make it from 1 to {MAX_SIZE}")
    scale = scale_of(layer, head_dim)
    scale = None if scale is None or math.isclose(scale, head_dim**-0.5) else scale
    value_dim = size(layer, ["v_head_dim"]) or head_dim
    softcap = factor(layer, "attn_logit_softcapping")
    return Shape(q_heads, kv_heads, head_dim, value_dim, window_of(layer), softcap, scale)


def kv_heads_of(layer: Settings, q_heads: int) -> int | None:
    if layer.get("qk_nope_head_dim") is not None:  # Latent attention expands to one K and V for each query head.
        return q_heads
    if layer.get("multi_query") and not layer.get("new_decoder_architecture"):
        return 1
    if layer.get("attn_type") == "multiquery_attention":
        return 1
    if layer.get("multi_query_attention") is False:
        return q_heads
    return size(layer, KV_HEADS)


def head_dim_of(layer: Settings, q_heads: int) -> int:
    if plain := size(layer, ["qk_nope_head_dim"]):
        rotary = 0 if layer.get("qk_rope_head_dim") == 0 else size(layer, ["qk_rope_head_dim"])
        if rotary is None:
            raise Refused("it has `qk_nope_head_dim` but no `qk_rope_head_dim`; add it")
        return plain + rotary
    if head_dim := size(layer, [*HEAD_DIM, "qk_head_dim"]):
        return head_dim
    width = next(filter(None, (size(layer, [key], MAX_SIZE**2) for key in WIDTH)), None)
    if width is None:
        raise Refused("it has neither `head_dim` nor `hidden_size`; add one")
    if width % q_heads:
        raise Refused(f"its hidden size {width} is not a multiple of its {q_heads} heads; add `head_dim`")
    return width // q_heads


def window_of(layer: Settings) -> int | None:
    window = next((layer[key] for key in WINDOW if layer.get(key)), None)
    if window is None or not layer["sliding"] or layer.get("use_sliding_window") is False:
        return None
    if type(window) is not int:
        raise Refused("its `sliding_window` is not a whole number; correct it, or make it null")
    return window if 0 < window < 2**31 else None  # Some switch it off with -1, or with a number past any context.


def scale_of(layer: Settings, head_dim: int) -> float | None:
    scale: float = (factor(layer, "query_pre_attn_scalar") or head_dim) ** -0.5
    if layer.get("scale_attn_weights") is False or UNSCALED_MODEL.search(str(layer.get("model_type"))):
        scale = 1.0
    scale = factor(layer, "softmax_scale") or factor(layer, "attention_multiplier") or scale
    if layer.get("scale_attn_by_inverse_layer_idx"):
        scale /= layer["index"] + 1
    rope = layer.get("rope_parameters") or layer.get("rope_scaling") or {}
    if layer.get("qk_nope_head_dim") and rope.get("rope_type", rope.get("type", "default")) != "default":
        # Latent attention folds YaRN's correction for long contexts into its scale.
        stretch = max(factor(rope, "factor") or 1, 1)
        scale *= (1 + 0.1 * (factor(rope, "mscale_all_dim") or 0) * math.log(stretch)) ** 2
    return scale


def strange_keys(settings: Settings) -> list[str]:
    """The keys in use that no list here has, and all those inside the settings of a block."""
    found = []
    for key, value in settings.items():
        if value and key not in SIZES and not OTHER_PART.search(key):
            found.append(key)
            blocks = value if isinstance(value, list) else [value]
            if key != "attn_config" and re.search("attn|attention|block|layer", key):
                for block in (block for block in blocks if isinstance(block, dict)):
                    found += [f"{key}_{inner}" for inner in [*strange_keys(block), *filter(block.get, SIZES)]]
    return found


def sets_shape(key: str, kv_heads_known: bool) -> bool:
    return bool(SETS_SIZES.search(key) or (not kv_heads_known and SETS_GROUPS.search(key)))


def size(layer: Settings, synonyms: list[str], most: int = MAX_SIZE) -> int | None:
    stated = {key: layer[key] for key in synonyms if layer.get(key) is not None}
    for key, value in stated.items():
        if type(value) is not int or not 1 <= value <= most:
            raise Refused(f"its `{key}` is {json.dumps(value)[:40]}; make it a whole number from 1 to {most}")
    if len(set(stated.values())) > 1:
        raise Refused(f"its settings and its model's defaults disagree, {json.dumps(stated)}; make them the same")
    return next(iter(stated.values()), None)


def factor(layer: Settings, key: str) -> float | None:
    """A positive number, or None where it is switched off."""
    value = layer.get(key)
    if value and (type(value) not in (int, float) or not 1e-9 < value < 1e9):
        raise Refused(f"its `{key}` is {json.dumps(value)[:40]}; make it a number from 1e-9 to 1e9, or null")
    return float(value) if value else None


if __name__ == "__main__":
    main()
