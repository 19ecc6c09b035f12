"""FlashInfer's fa3 kernels, which it prefers on Hopper."""

from attnfuzz import route
from attnfuzz.adapters.flashinfer_kernels import LIMITS, paged_prefill, prefill
from attnfuzz.adapters.gpu import require_hopper

require_hopper()

FA3 = LIMITS | {"head_dims": [64, 128, 256]}
UNMASKED = {"kernel": "fa3", "mask": None}

kernels = {
    "prefill": route(prefill, UNMASKED, batches=[1], **FA3),
    "narrow-values": route(prefill, UNMASKED, batches=[1], **FA3 | {"head_dims": [192], "value_dims": [128]}),
    # It wants equal strides for K and V.
    "paged-prefill": route(paged_prefill, {"kernel": "fa3", "sinks": None}, contiguous=True, **FA3),
    "paged-sinks": route(paged_prefill, {"kernel": "fa3", "softcap": None}, contiguous=True, **FA3),
}
