"""Writes tensors as a safetensors file for `attnfuzz check`, with no library beyond the tensors' own."""

from __future__ import annotations

import json
import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnfuzz.arrays import unload

_DTYPES = {
    "f32": "F32",
    "f16": "F16",
    "bf16": "BF16",
    "float64": "F64",
    "bool": "BOOL",
    "bool_": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "longlong": "I64",
}


def _unloaded(name: str, value: Any) -> tuple[str, list[int], bytes | bytearray]:
    numbers = [value] if isinstance(value, int) else value
    if isinstance(numbers, (list, tuple)) and all(isinstance(number, int) for number in numbers):
        return "I64", [len(numbers)], struct.pack(f"<{len(numbers)}q", *numbers)
    unloaded = unload(value)
    if unloaded is None or unloaded[0] not in _DTYPES:
        raise TypeError(f"`{name}` is {unloaded[0] if unloaded else type(value).__name__}, which attnfuzz cannot read")
    return _DTYPES[unloaded[0]], unloaded[1], unloaded[2]


def save(tensors: Mapping[str, Any], path: Path) -> None:
    header, parts, end = {}, [], 0
    for name, value in tensors.items():
        dtype, shape, data = _unloaded(name, value)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        parts.append(data)
        end += len(data)
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.writelines([struct.pack("<Q", len(text)), text, *parts])


def main() -> None:
    """Converts a `torch.save` file. The last line of an error is what the user sees."""
    try:
        import torch
    except ImportError:
        sys.exit(f"reading a torch.save file needs PyTorch, which {sys.executable} lacks; name another with --python")
    try:
        loaded = torch.load(sys.argv[1], map_location="cpu", weights_only=True)
    except Exception as error:  # noqa: BLE001 - PyTorch raises many kinds for a bad file
        sys.exit(f"PyTorch cannot load it as tensors alone ({type(error).__name__}); save a plain dict of tensors")
    if not isinstance(loaded, Mapping):
        sys.exit(f"it holds a {type(loaded).__name__}; save a dict such as {{'q': q, 'k': k, 'v': v, 'out': out}}")
    readable = {}
    for name, value in loaded.items():
        try:
            _unloaded(name, value[:0] if isinstance(value, torch.Tensor) and value.ndim else value)
            readable[str(name)] = value
        except TypeError:
            continue
    save(readable, Path(sys.argv[2]))
