"""Writes tensors as a safetensors file for `attnfuzz check`, with no library beyond the tensors' own."""

from __future__ import annotations

import json
import math
import re
import struct
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnfuzz.arrays import unload

# Before this release, weights-only loading could be made to run code (CVE-2025-32434 and CVE-2026-24747).
_SAFE_TORCH = (2, 10)
_DEEPEST = 16
_MOST_ENTRIES = 100_000
_MOST_ELEMENTS = 1 << 28
_DTYPES = {
    "f32": "F32",
    "f16": "F16",
    "bf16": "BF16",
    "float64": "F64",
    "e4m3": "F8_E4M3",
    "e5m2": "F8_E5M2",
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
    if isinstance(value, float):
        return "F64", [], struct.pack("<d", value)
    unloaded = unload(value)
    if unloaded is None or unloaded[0] not in _DTYPES:
        raise TypeError(f"`{name}` is {unloaded[0] if unloaded else type(value).__name__}, which attnfuzz cannot read")
    return _DTYPES[unloaded[0]], unloaded[1], unloaded[2]


def serialised(tensors: Mapping[str, Any]) -> bytes:
    header, parts, end = {}, [], 0
    for name, value in tensors.items():
        dtype, shape, data = _unloaded(name, value)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        parts.append(data)
        end += len(data)
    text = json.dumps(header).encode()
    return b"".join([struct.pack("<Q", len(text)), text, *parts])


def save(tensors: Mapping[str, Any], path: Path) -> None:
    path.write_bytes(serialised(tensors))


def _flattened(loaded: Any) -> dict[str, Any]:
    """Each value under its path, such as `layers.0.q`."""
    found: dict[str, Any] = {}
    waiting = [("", loaded, 0)]
    while waiting:
        path, value, depth = waiting.pop()
        is_numbers = isinstance(value, (list, tuple)) and all(each is None or isinstance(each, int) for each in value)
        if is_numbers:
            # An open side of a window is None or -1.
            found[path] = [-1 if each is None else each for each in value]
        elif isinstance(value, (Mapping, list, tuple)):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            waiting += [(f"{path}.{key}" if path else str(key), each, depth + 1) for key, each in items]
        elif value is not None:
            found[path] = value
        if depth > _DEEPEST or len(found) + len(waiting) > _MOST_ENTRIES:
            sys.exit(
                f"it is nested over {_DEEPEST} deep, or has over {_MOST_ENTRIES} entries; save one layer's tensors"
            )
    return found


def _load(path: str) -> Any:
    try:
        import torch
    except ImportError:
        sys.exit(f"reading a torch.save file needs PyTorch, which {sys.executable} lacks; name another with --python")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_TORCH:
        sys.exit(
            f"a crafted file can run code in PyTorch {torch.__version__}, even when only weights are loaded; "
            "name an interpreter with 2.10 or later in --python, or save the tensors as safetensors"
        )
    is_zip = zipfile.is_zipfile(path)
    try:
        # Mapped, so that a tensor which is not wanted is never read. The format from before PyTorch 1.6 cannot be.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # noqa: BLE001 - PyTorch raises many kinds for a bad file
        if not is_zip and "zipfile format" in str(error):
            sys.exit(
                "it is in PyTorch's legacy format, which cannot be loaded safely; "
                "save it again without _use_new_zipfile_serialization=False"
            )
        held = re.search(r"GLOBAL (\S+)", str(error))
        detail = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0].partition(". ")[0]
        reason = f"it holds a {held[1]}" if held else f"{type(error).__name__}: {detail}"
        sys.exit(f"PyTorch cannot load it as tensors alone ({reason}); save a plain dict of tensors")


def main() -> None:
    """Lists the names in a `torch.save` file, and converts those that it is then told to.

    The last line of an error is what the user sees.
    """
    loaded = _load(sys.argv[1])
    if not isinstance(loaded, (Mapping, list, tuple)):
        sys.exit(f"it holds a {type(loaded).__name__}; save a dict such as {{'q': q, 'k': k, 'v': v, 'out': out}}")
    values = _flattened(loaded)
    print(json.dumps(list(values)), flush=True)
    wanted = {name: values[name] for name in json.loads(sys.stdin.readline() or "[]")}
    for name, value in wanted.items():
        if math.prod(getattr(value, "shape", [])) > _MOST_ELEMENTS:
            sys.exit(f"`{name}`: it is too large: {list(value.shape)} is past the limit of 2^28 elements")
    try:
        save(wanted, Path(sys.argv[2]))
    except TypeError as error:
        sys.exit(str(error))
