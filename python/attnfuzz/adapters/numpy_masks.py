"""Dense NumPy masks in the forms that callers pass them."""

from typing import Any

import numpy as np

# A softmax over a row of -inf is NaN, and these routes' libraries promise nothing else.
PLAIN_SOFTMAX: dict[str, Any] = {"empty_rows": "any"}


def broadcast(mask: Any, axes: tuple[int, ...] = (0, 2)) -> Any:
    """Drops each of these axes along which the mask repeats."""
    for axis in axes:
        first = mask.take([0], axis)
        if (mask == first).all():
            mask = first
    return mask


def additive(mask: Any, dtype: Any) -> Any:
    return np.where(mask, 0, -np.inf).astype(dtype)
