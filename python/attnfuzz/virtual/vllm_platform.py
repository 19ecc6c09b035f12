"""Makes vLLM take the virtual GPU for an NVIDIA card, so that it picks the tiles and branches that it would there.

vLLM's own CUDA platform cannot serve: it is found through NVML, and it loads an extension that needs the driver.
"""

from __future__ import annotations

import contextlib
import os
import sys
import types
from collections.abc import Iterator
from unittest import mock

from attnfuzz.imports import once_imported, replaced


@contextlib.contextmanager
def _platform(capability: tuple[int, int]) -> Iterator[None]:
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    class VirtualPlatform(Platform):  # type: ignore[misc]
        _enum = PlatformEnum.CUDA
        device_name = device_type = "cuda"

        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
            return DeviceCapability(*capability)

    with replaced(sys.modules["vllm.platforms"], _current_platform=VirtualPlatform()):
        yield


@contextlib.contextmanager
def installed(capability: tuple[int, int]) -> Iterator[None]:
    absent = {
        # This module only configures torch.compile, and importing Inductor for that is most of the cost of vLLM.
        "vllm.env_override": types.ModuleType("vllm.env_override"),
        # FlashAttention 3 has no PTX, and takes seconds to load.
        "vllm.vllm_flash_attn._vllm_fa3_C": None,
    }
    with contextlib.ExitStack() as undo:
        for name in absent.keys() - sys.modules.keys():
            sys.modules[name] = absent[name]  # type: ignore[assignment]
            undo.callback(sys.modules.pop, name, None)
        # Unless this is empty, vLLM swaps Triton for a placeholder when it finds no driver.
        undo.enter_context(mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""))
        undo.enter_context(once_imported("vllm.platforms", lambda: _platform(capability)))
        yield
