"""What a run gives back, and the file that carries it to another machine."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import safetensors
import safetensors.torch
import torch

from ettap._files import StrPath, existing, replacing
from ettap.backends import Interior
from ettap.devtools.run.stored import LazyTensors
from ettap.errors import EttapError, first_line

_FORMAT, _VERSION = "ettap-run", "2"


class Outputs(list[Any]):
    """The outputs of one call, as the runtime's `execute` returns them.

    Attributes:
        taps: Each observed value by its node's name, if they were brought home as outputs. A
            tensor is read from a scratch file each time that it is looked up.
        program_sha256: Of the .pte that the taps are from.
        state: With taps: each mutable buffer, as this call found it.
        seconds: How long the call took on the installed runtime; None through a runner.
        written: With taps: each mutable buffer, as this call left it.
        inputs_sha256: Of the call's inputs; empty if that is not known.
    """

    def __init__(
        self,
        outputs: Iterable[Any],
        taps: Mapping[str, torch.Tensor],
        program_sha256: str,
        state: Mapping[str, torch.Tensor],
        seconds: float | None = None,
        written: Mapping[str, torch.Tensor] | None = None,
        inputs_sha256: str = "",
    ) -> None:
        super().__init__(outputs)
        self.taps = taps
        self.program_sha256 = program_sha256
        self.state = state
        self.seconds = seconds
        self.written = written or {}
        self.inputs_sha256 = inputs_sha256
        self.interiors: Mapping[str, Interior] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        known = list(self), dict(self.taps), self.program_sha256, dict(self.state), self.seconds
        return Outputs, (*known, dict(self.written), self.inputs_sha256)


def save_outputs(calls: Sequence[Outputs], path: StrPath) -> None:
    """A safetensors file. Its metadata lists each call's outputs and taps, in order."""
    tensors: dict[str, torch.Tensor] = {}

    def stored(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return {"value": value}
        tensors[key := str(len(tensors))] = value.clone(memory_format=torch.contiguous_format)
        return {"tensor": key}

    index = [
        {
            "outputs": list(map(stored, call)),
            "taps": {name: stored(value) for name, value in call.taps.items()},
            "state": {name: stored(value) for name, value in call.state.items()},
            "written": {name: stored(value) for name, value in call.written.items()},
            "inputs_sha256": call.inputs_sha256,
        }
        for call in calls
    ]
    metadata = {"format": _FORMAT, "version": _VERSION, "calls": json.dumps(index)}
    with replacing(path) as scratch:
        metadata["program_sha256"] = calls[0].program_sha256
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def load_outputs(path: StrPath) -> list[Outputs]:
    file = existing(path, "run")
    try:
        stored: Any = safetensors.safe_open(file, "pt")
        metadata = stored.metadata() or {}
        if metadata.get("format") != _FORMAT:
            raise ValueError("it holds other tensors")
        if metadata["version"] not in ("1", _VERSION):
            raise EttapError(f"{str(file)!r} has a newer format version. Upgrade ettap.")

        def value(entry: dict[str, Any]) -> Any:
            # The copy is aligned, and so gives PyTorch's kernels the same last bits.
            return (
                stored.get_tensor(entry["tensor"]).clone() if "tensor" in entry else entry["value"]
            )

        def lazily(entries: dict[str, Any]) -> LazyTensors[str]:
            return LazyTensors({name: partial(value, entry) for name, entry in entries.items()})

        return [
            Outputs(
                map(value, call["outputs"]),
                lazily(call["taps"]),
                metadata["program_sha256"],
                lazily(call.get("state", {})),
                written=lazily(call.get("written", {})),
                inputs_sha256=call.get("inputs_sha256", ""),
            )
            for call in json.loads(metadata["calls"])
        ]
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise EttapError(
            f"{str(file)!r} cannot be read as a run ({first_line(error)}). Give a whole file that "
            "`ettap run --outputs` or ettap.run(..., save_outputs=) wrote."
        ) from error
