"""A Core AI delegate's asset, run and read by Apple's own coreai-core."""

import contextlib
import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ettap._files import scratch
from ettap._processes import Process
from ettap.backends.base import Interior, Payload, Step
from ettap.errors import NotSimulatedError, RunError

Named = Callable[[str], bytes]

_ASSET, _LOG_LINES = "model.aimodel", 3
_MOVES = {"constant", "reshape", "transpose", "cast"}
_ONE_AT_A_TIME = threading.Lock()


def _unpacked(manifest: dict[str, Any], named: Named, folder: Path) -> Path:
    if manifest["packaging"] != "inline":
        raise NotSimulatedError("an asset that was compiled ahead of time for Apple's chips")
    for name in manifest["files"]:
        if folder not in (file := (folder / name).resolve()).parents:
            raise RunError(f"The asset names a file outside itself: {name!r}.", "load")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(named(f"coreai/{manifest['hash']}/{name}"))
    return folder / _ASSET


def read_payload(lowered: Any) -> Payload:
    """The asset tells how often it has each operator, and not how they are connected."""
    from coreai.authoring import AIModelAsset

    def named(key: str) -> bytes:
        store = lowered.named_data_store_output
        return bytes(store.buffers[store.pte_data[key].buffer_index])

    manifest = json.loads(lowered.processed_bytes)
    with scratch() as folder:
        asset = AIModelAsset.load(_unpacked(manifest, named, folder.resolve()))
        counts = asset.summary(include_statistics=True).operation_distribution
    steps = [Step(name, (), (), name in _MOVES) for name, count in counts for _ in range(count)]
    return Payload(steps, manifest["output_names"])


class LoadedAsset:
    """One delegate, with its states. They start as zeros."""

    def __init__(self, payload: bytes, named: Named) -> None:
        self._manifest, held = json.loads(payload), contextlib.ExitStack()
        weakref.finalize(self, held.close)
        self._path = _unpacked(self._manifest, named, held.enter_context(scratch()).resolve())
        self.input_count = len(self._manifest["input_names"])
        self._states: dict[str, Any] = {}

    def reset(self) -> None:
        self._states = {}

    def run(self, inputs: Sequence[Tensor], *, watch: bool) -> list[tuple[Tensor, Interior | None]]:
        given = dict(zip(self._manifest["input_names"], map(_as_array, inputs), strict=True))
        request = str(self._path), self._manifest["function"], given, self._states
        with _ONE_AT_A_TIME:
            outputs, self._states = _server(os.getpid()).ask(request)
        return [(_as_tensor(outputs[name]), None) for name in self._manifest["output_names"]]


class _Server:
    """The process of `server.py`. The runtime is native code, and aborts on some graphs."""

    def __init__(self) -> None:
        self._held = held = contextlib.ExitStack()
        weakref.finalize(self, held.close)
        self._log = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        words = [sys.executable, "-P", str(Path(__file__).with_name("server.py"))]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process: Any = held.enter_context(Process(words, **pipes))

    def ask(self, request: Any) -> Any:
        start = self._log.seek(0, os.SEEK_END)
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            stage, answer = pickle.load(self._process.stdout)
        except BaseException as error:  # After an interruption, an answer would be left over.
            self._log.seek(start)
            lines = self._log.read().decode(errors="replace").splitlines()
            _server.cache_clear()
            self._held.close()
            if not isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                raise
            said = "\n".join([line for line in lines if "rror" in line][:_LOG_LINES])
            raise RunError(f"Apple's runtime crashed. {said}".strip()) from error
        if stage:
            raise RunError(f"Apple's runtime failed: {answer}", stage)
        return answer


@functools.cache
def _server(owner: int) -> _Server:
    """A process that was forked has its own."""
    return _Server()


def _as_array(tensor: Tensor) -> Any:
    import ml_dtypes

    dense, name = tensor.detach().contiguous(), str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return dense.numpy()
    bits = dense.view(torch.uint8 if dense.itemsize == 1 else torch.uint16)
    return bits.numpy().view(getattr(ml_dtypes, name))


def _as_tensor(array: Any) -> Tensor:
    dtype = getattr(torch, array.dtype.name)
    flat = torch.from_numpy(array.reshape(-1).view("uint8").copy())
    return (
        flat.view(dtype).reshape(array.shape)
        if array.size
        else torch.empty(array.shape, dtype=dtype)
    )
