"""FlashInfer's fa3 kernels, which it prefers on Hopper."""

from attnfuzz import route
from attnfuzz.adapters.flashinfer_kernels import (
    ANY_SPLIT,
    COMMON_SIZES,
    FP8,
    LATENT,
    LIMITS,
    PLAIN,
    SPARSE,
    TAKES_ALL,
    UNQUANTISED,
    few_modules,
    latent,
    paged_prefill,
    prefill,
    sparse,
)
from attnfuzz.adapters.gpu import require_hopper

require_hopper()

FA3 = LIMITS | COMMON_SIZES
UNMASKED = {"kernel": "fa3", "mask": None}
PAGED = PLAIN | {"kernel": "fa3", "q_descale": None}
# It takes an fp8 cache only with fp8 queries, and then has no window or softcap.
ALL_FP8 = ANY_SPLIT | {"kernel": "fa3", "sinks": None, "window": None, "softcap": None}
# `repack_fp8_kv_to_bf16` rounds the descale to bf16 as well as each product, which "f32-scores" does not allow.
LATENT_FP8 = LATENT | {"dtypes": ["bf16"], "kv_dtypes": ["e4m3"], "precision": "default"}

every_route = {
    "prefill": route(prefill, UNMASKED, batches=[1], **FA3),
    "narrow-values": route(prefill, UNMASKED, batches=[1], **FA3 | {"head_dims": [192], "value_dims": [128]}),
    # It wants equal strides for K and V.
    "paged-prefill": route(paged_prefill, PAGED | {"sinks": None}, contiguous=True, **FA3),
    "paged-sinks": route(paged_prefill, PAGED | {"softcap": None}, contiguous=True, **FA3),
    "paged-fp8": route(paged_prefill, ALL_FP8, contiguous=True, **FA3 | FP8 | {"precision": "fp8-weights"}),
    "latent": route(latent, UNQUANTISED | {"kernel": "fa3"}, **LATENT),
    "latent-fp8": route(latent, {"kernel": "fa3"}, **LATENT_FP8),
    # It hands smaller groups to the decode kernel, whichever kernel is named.
    "sparse": route(sparse, {"kernel": "fa3"}, groups="4-", **SPARSE),
}
few_routes = {
    **{name: few_modules(every_route[name], "softcap") for name in ("prefill", "paged-prefill", "sparse")},
    "latent": few_modules(every_route["latent"], head_dims=[576]),
}
kernels = every_route if TAKES_ALL else few_routes
