"""Watches a call from within: the virtual GPU's report, and the autotune configurations that ran."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attnfuzz.autotune import Tuning, is_interpreted

if TYPE_CHECKING:
    from attnfuzz.virtual.runtime import Runtime

_NO_KERNEL = "it launched no kernel on the virtual GPU, where PyTorch's own operators run on the CPU"


class Watch:
    def __init__(self, gpu: Runtime | None) -> None:
        self.gpu = gpu
        self.tuning = Tuning()
        self._has_launched = False
        self._traced_address = 0

    def begin_call(self, call: dict[str, Any]) -> None:
        execution = call.get("execution", {})
        self.tuning.begin_call(execution.get("tuning", 0))
        self._traced_address = 0
        if self.gpu is not None:
            self.gpu.begin_call(execution.get("schedule", 0), call["budget"], "traced" in call)

    def trace(self, result: Any, position: int) -> None:
        """Asks where one element of a result, counted in row-major order, was made."""
        if self.gpu is None or not getattr(result, "is_cuda", False):
            return
        offset = 0
        for size, stride in zip(reversed(result.shape), reversed(result.stride())):
            position, index = divmod(position, max(size, 1))
            offset += index * stride
        self._traced_address = self.gpu.address(result) + offset * result.element_size()

    def misfit(self) -> str | None:
        """Until a kernel has run, an error in a library of an untried version is taken for one of its hooks."""
        return None if self.gpu is None or self._has_launched else self.gpu.doubt

    def end_call(self, has_finished: bool) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """What was seen (`Inside` in `src/backend/inside.rs`), and any outcome that overrules the function's own."""
        explored: dict[str, Any] = {"configurations": self.tuning.offered}
        site = {"configuration": "; ".join(self.tuning.used) or None}
        inside: dict[str, Any] = {"explored": explored, "site": site}
        if self.gpu is None:
            return inside if self.tuning.offered else None, None
        report = self.gpu.end_call(self._traced_address)
        explored.update(
            lines=report["coverage"]["lines"], instructions=report["instructions"], seconds=report["seconds"]
        )
        inside.update(edges=report["coverage"]["edges"], was_loaded=report["was_loaded"])
        site["source"] = report["source"]
        explored["calls_without_kernel"] = int(has_finished and not report["launches"] and not is_interpreted())
        self._has_launched |= report["launches"] > 0
        if report["fault"]:
            return inside, {"faulted": {"kind": report["fault"]["kind"], "message": report["fault"]["message"]}}
        if report["unsupported"]:
            return inside, {"unsupported": report["unsupported"]}
        if has_finished and not self._has_launched and not is_interpreted():
            return inside, {"unsupported": self.misfit() or _NO_KERNEL}
        return inside, None
