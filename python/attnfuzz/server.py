"""Runs the binary's calls on a function. It reports what happened and judges nothing."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from attnfuzz import busy
from attnfuzz.arrays import CANARY, SIZES, Arrays, arrays_for, unload
from attnfuzz.autotune import is_interpreted
from attnfuzz.declare import Route, Unsupported
from attnfuzz.fingerprint import Fingerprint
from attnfuzz.inside import Watch
from attnfuzz.results import Results, UnclearResults, named
from attnfuzz.versions import versions
from attnfuzz.wire import Wire

if TYPE_CHECKING:
    from attnfuzz.virtual.runtime import Runtime

Reply = tuple[Any, list[Any]]

# While a call is inside this module or a compiler, its time is not a hang.
_IMPORTER = "importlib._bootstrap"
# What nearly every Triton kernel is compiled for.
_TRITON_SPECIALTIES = ["dtype", "head_dim", "group", "page_size", "strides", "causal"]
# What PyTorch says when a call gets past the stand-ins.
_NEEDS_DRIVER: tuple[str, ...] = (
    "no NVIDIA driver",
    "driver version is insufficient",
    "No CUDA GPUs",
    "not compiled with CUDA",
)
_NEEDS_DRIVER += ("no CUDA-capable device",)
# What libraries say when they have no kernel for this card.
_OTHER_CARD = ("only supports Ampere", "no kernel image is available")
_NO_BF16 = "bf16 is left out, since Triton's interpreter multiplies it wrongly; the virtual GPU does not"


def _ran(outcome: dict[str, Any], spoiled: bool = False) -> dict[str, Any]:
    return {"ran": {"outcome": outcome, "spoiled": spoiled}}


def _faulted(kind: str, message: str, spoiled: bool = False) -> Reply:
    return _ran({"faulted": {"kind": kind, "message": _valid(message)}}, spoiled), []


def _valid(text: str) -> str:
    """Short, and without the lone surrogates that JSON cannot carry."""
    return text[:4000].encode(errors="replace").decode()


def _describe(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    # Triton's compiler quotes the source first, and says what is wrong last, or in the error's cause.
    while hasattr(error, "error_message") and not error.error_message and error.__cause__:
        error = error.__cause__
    text = f"{getattr(error, 'error_message', None) or ''}\n{error}".strip()
    # A bare assert has no words of its own to tell it from another.
    words = f": {text}" if text else f" at `{place.line}`"
    return f"{type(error).__name__}{words}\nat {os.path.basename(place.filename)}:{place.lineno}"


def _between_canaries(buffer: bytes | memoryview) -> bytearray:
    return bytearray().join((CANARY, buffer, CANARY))


class Server:
    def __init__(
        self, wire: Wire, routes: dict[str, Route], origin: tuple[str, str] | None, gpu: Runtime | None
    ) -> None:
        """`origin` is the file and name of a user's function, and None for anything else. `gpu` is the virtual one."""
        self.wire = wire
        self.origin = origin
        self.gpu = gpu
        self.watch = Watch(gpu)
        self.names = list(routes)
        wire.send("whichkeywords")
        if (answer := wire.receive()) is None:
            raise ConnectionResetError
        self.forms = {route: route.forms(answer[0]["keywords"]) for route in routes.values()}
        self.routes = [(route, arrays_for(route, gpu is not None)) for route in routes.values()]
        self.fingerprint = Fingerprint()
        self.calling = False
        # How long the current call has been seen compiling.
        self.compiling = 0.0

    def serve(self) -> None:
        self.wire.send({"declared": self._declaration()})
        with busy.reporting_when(self._is_busy, self.wire), self.watch.tuning.installed():
            while received := self.wire.receive():
                request, buffers = received
                if request == "code":
                    self.wire.send({"code": self.fingerprint.digests()})
                elif "source" in request:
                    self._answer(self._source, request["source"])
                else:
                    self._run_batch(request["run"]["calls"], request["run"]["seconds"], iter(buffers))

    def _run_batch(self, calls: list[dict[str, Any]], seconds: float, buffers: Iterator[memoryview]) -> None:
        deadline = time.monotonic() + seconds
        for index, call in enumerate(calls):
            if index and time.monotonic() > deadline:
                self.wire.send("overdue")
                break
            self._answer(self._run_watched, call, [next(buffers) for _ in call["inputs"]])

    def _answer(self, work: Callable[..., Reply], *arguments: Any) -> None:
        self.calling = True
        reply = work(*arguments)
        self.calling = False
        self.wire.send(*reply)

    def _declaration(self) -> dict[str, Any]:
        routes = [route for route, _ in self.routes]
        hardware = next(filter(None, (route.hardware or arrays.device_name for route, arrays in self.routes)), None)
        interpreted = is_interpreted() and not any(route.is_adapter for route in routes)
        declarations = [self._limits(route, interpreted) for route in routes]
        untested = dict.fromkeys(name for route in routes for name in route.parameters if name not in self.forms[route])
        notes = [f"nothing is passed for {', '.join(untested)}"] if untested else []
        device: Any = {"virtual": self.gpu.arch} if self.gpu else {"hardware": hardware} if hardware else "cpu"
        return {
            "routes": list(zip(self.names, declarations)),
            "device": "emulated" if interpreted or any(route.emulated for route in routes) else device,
            "versions": versions(routes),
            "has_default_scale": all(route.parameters.get("scale", False) for route in routes),
            "notes": [*notes, _NO_BF16] if interpreted else notes,
        }

    def _limits(self, route: Route, interpreted: bool) -> dict[str, Any]:
        """A route's declaration, with what follows from where it runs."""
        limits = route.declaration()
        limits |= {"keywords": list(self.forms[route]), "tuned": interpreted or route.needs_gpu}
        limits["interpreted"] = interpreted or route.emulated
        if interpreted:
            dtypes = limits.get("dtypes") or ["f32", "f16"]
            return limits | {"accelerator": False, "dtypes": [dtype for dtype in dtypes if dtype != "bf16"]}
        uses_triton = route.needs_gpu and not route.is_adapter and "triton" in sys.modules
        if uses_triton and not {"reuse_shape", "reuse_options"} & limits.keys():
            limits.setdefault("compiles_for", _TRITON_SPECIALTIES)
        return limits | {"accelerator": False, "scheduled": True} if self.gpu else limits

    def _is_busy(self, seconds: float) -> bool:
        is_compiling = self.calling and busy.is_inside([*busy.COMPILERS, _IMPORTER])
        self.compiling += seconds if is_compiling else 0.0
        return is_compiling or (self.calling and self.gpu is not None and self.gpu.is_busy())

    def _source(self, index: int) -> Reply:
        from attnfuzz.standalone import source_of

        return {"source": source_of(self.routes[index][0], self.names[index], self.origin)}, []

    def _run_watched(self, call: dict[str, Any], buffers: list[memoryview]) -> Reply:
        self.watch.begin_call(call)
        start = time.perf_counter()
        self.compiling = 0.0
        reply = self._run(call, buffers)
        if "ran" in reply[0]:
            reply[0]["ran"] |= {"seconds": time.perf_counter() - start, "compiling": self.compiling}
        inside, outcome = self.watch.end_call(has_finished=bool(reply[1]))
        if inside is not None:
            self.wire.send({"inside": inside})
        return reply if outcome is None else (_ran(outcome), [])

    def _run(self, call: dict[str, Any], buffers: list[memoryview]) -> Reply:
        route, arrays = self.routes[call["route"]]
        try:
            tensors, handles = {}, []
            for buffer, (name, layout) in zip(buffers, call["inputs"].items()):
                view, handle = arrays.load(_between_canaries(buffer), layout)
                tensors[name] = arrays.spread(view, layout) if "far" in layout else view
                handles.append(handle)
            if call.get("shared_kv"):
                layout = call["inputs"]["v"]
                tensors["v"] = tensors["k"][tuple(slice(layout["dims"][axis]) for axis in layout["axes"])]
            if "out" in self.forms[route]:
                tensors["out"], guarded = _poisoned(arrays, call["results"]["out"])
            for layout in call["results"].values():
                arrays.poison(layout)
            keywords = _keywords(self.forms[route], arrays, call, tensors)
            if self.gpu is not None:
                self.gpu.name_tensors(tensors | keywords)
            results = _results(route, arrays, keywords, tensors)
            integers = [name for name, form in self.forms[route].items() if form in ("int32", "int64")]
            changed = [name for name in integers if keywords[name].tolist() != call["options"][name]]
            unloaded = {part: unload(each) for part, each in results.items() if each is not None or part == "out"}
            if "traced" in call:
                self.watch.trace(results.get(call["traced"][0]), call["traced"][1])
            afterwards = list(map(arrays.contents, handles))
            around_out = arrays.contents(guarded) if "out" in tensors else CANARY
        except (Unsupported, NotImplementedError) as reason:
            return _ran({"unsupported": _valid(str(reason)) or type(reason).__name__}), []
        except UnclearResults as error:
            return _faulted("bad-output", str(error))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - whatever it raises is the finding
            message = _describe(error)
            if misfit := self.watch.misfit():
                return _ran({"unsupported": _valid(f"{misfit} ({message.splitlines()[0]})")}), []
            if any(words in message for words in _OTHER_CARD):
                return _ran({"unsupported": _valid(message.splitlines()[0])}), []
            if self.gpu is not None and any(words in message for words in _NEEDS_DRIVER):
                return _ran(
                    {"unsupported": f"it calls CUDA in a way that the virtual GPU lacks: {_valid(message)}"}
                ), []
            kind = "out-of-bounds" if "illegal memory access" in message else "error"
            return _faulted(kind, message, arrays.is_spoiled())
        for index, (buffer, after) in enumerate(zip(buffers, afterwards)):
            if not (after.startswith(CANARY) and after.startswith(buffer, len(CANARY)) and after.endswith(CANARY)):
                byte = next((i for i, (old, new) in enumerate(zip(_between_canaries(buffer), after)) if old != new), 0)
                return {"modified": {"input": index, "byte": byte - len(CANARY)}}, []
        if not (around_out.startswith(CANARY) and around_out.endswith(CANARY)):
            return _faulted("out-of-bounds", "it wrote to memory beside out")
        if changed:
            return _faulted("input-modified", f"it changed its input {changed[0]}")
        described, data = [], []
        for part, array in unloaded.items():
            if array is None:
                return _faulted("bad-output", f"it returned {type(results[part]).__name__}, not an array")
            described.append({"part": part, "dtype": array[0], "shape": array[1]})
            data.append(array[2])
        return _ran({"finished": described}), data


def _results(route: Route, arrays: Arrays, keywords: dict[str, Any], tensors: dict[str, Any]) -> Results:
    inputs = [tensors["q"], tensors["k"], tensors["v"]]

    def attend(*inputs: Any) -> Results:
        results = named(route.function(*inputs, **keywords, **route.fixed))
        # Autograd's would be judged in their place.
        if "dq" in results and "d_out" not in keywords:
            raise UnclearResults("it returned gradients of its own, which need the keyword `d_out`")
        return results | {"out": keywords["out"]} if "out" in keywords else results

    if "d_out" in tensors and "d_out" not in keywords:
        return arrays.differentiate(attend, inputs, tensors["d_out"])
    return attend(*inputs)


def _keywords(forms: dict[str, str], arrays: Arrays, call: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """The forms are those of `Form` in `src/options/definition.rs`."""
    options = call["options"]
    keywords = dict(options.get("parameters", {}))
    for name, form in forms.items():
        if form in ("int32", "int64"):
            keywords[name] = arrays.integers(options[name], form == "int64")
        elif form == "truths":
            keywords[name] = arrays.integers(options[name], False) != 0
        elif form == "sides":
            sides = options[name]["left"], options[name]["right"]
            keywords[name] = None if sides == (None, None) else sides
        elif form == "mask":
            keywords[name] = tensors[name] if name in tensors else _all_visible(arrays, call["shape"])
        elif form in ("tensor", "out"):
            keywords[name] = tensors.get(name)
        elif form == "plain" or options[name] is not None:
            keywords[name] = options.get(name)
    return keywords


def _poisoned(arrays: Arrays, layout: dict[str, Any]) -> tuple[Any, Any]:
    """An array whose every byte is that of the canaries, and so NaN, with its handle."""
    return arrays.load(_between_canaries(CANARY[:1] * (layout["length"] * SIZES[layout["element"]])), layout)


def _all_visible(arrays: Arrays, shape: dict[str, int]) -> Any:
    batch, rows, keys = shape["batch"], shape["q_len"], shape["kv_len"]
    strides = [rows * keys, rows * keys, keys, 1]
    layout = {"element": "bool", "dims": [batch, 1, rows, keys], "strides": strides, "offset": 0, "axes": range(4)}
    return arrays.load(_between_canaries(b"\x01" * (batch * rows * keys)), layout)[0]
