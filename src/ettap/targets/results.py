"""What a run gives back, and the file that carries it to another machine.

`_described` lays the file out. Version 1 has no hash of its inputs, so such a run is judged like
another runtime's ETDump.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from ettap._files import StrPath, existing, replacing
from ettap.backends import Interior
from ettap.errors import EttapError, first_line
from ettap.targets.tensor_file import LazyTensors

_FORMAT, _VERSION = "ettap-run", "4"
_PADDED_TO, _LONGEST_HEAD = 64, 10**8


class HalfPrecision(NamedTuple):
    """The ids of the backends that a probe has seen do better in fp16 than they do on Arm."""

    wide_sums: frozenset[str] = frozenset()
    """They sum products in fp32."""
    keeps_subnormals: frozenset[str] = frozenset()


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
        device: The model and driver of the phone that ran it through adb, or the emulated core.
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
        self.device = ""
        self.half_precision = HalfPrecision()
        self.interiors: Mapping[str, Interior] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        known = list(self), dict(self.taps), self.program_sha256, dict(self.state), self.seconds
        target = {"device": self.device, "half_precision": self.half_precision}
        return Outputs, (*known, dict(self.written), self.inputs_sha256), target


def save_outputs(calls: Sequence[Outputs], path: StrPath) -> None:
    """A safetensors file. Its metadata lists each call's outputs and taps, in order."""
    metadata, tensors = _described(calls)
    dense = {
        key: x.permute(x.dim_order()).clone(memory_format=torch.contiguous_format)
        for key, x in tensors.items()
    }
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(dense, metadata))


def head_of_run(calls: Sequence[Outputs]) -> tuple[bytes, dict[int, int], int]:
    """That file up to its first tensor; each tensor's offset, by its `id`; and the file's size."""
    metadata, tensors = _described(calls)
    entries: dict[str, Any] = {"__metadata__": metadata}
    offsets, end = {}, 0
    # The format allows no gaps, so this is what aligns them.
    for key, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        sample = json.loads(safetensors.torch.save({key: torch.empty(0, dtype=x.dtype)})[8:])
        offsets[id(x)], end = end, end + x.nbytes
        place = {"shape": x.permute(x.dim_order()).shape, "data_offsets": [offsets[id(x)], end]}
        entries[key] = sample[key] | place
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % _PADDED_TO)
    head = len(text).to_bytes(8, "little") + text
    return head, {key: len(head) + offset for key, offset in offsets.items()}, len(head) + end


def _described(calls: Sequence[Outputs]) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}

    def stored(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return {"value": value}
        tensors[key := str(len(tensors))] = value
        return {"tensor": key, "dim_order": value.dim_order()}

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
    metadata |= {"program_sha256": calls[0].program_sha256, "device": calls[0].device}
    wide, keeping = (" ".join(sorted(ids)) for ids in calls[0].half_precision)
    return metadata | {"wide_sums": wide, "keeps_subnormals": keeping}, tensors


def _the_run_in(folder: Path) -> Path:
    def is_run(file: Path) -> bool:
        with file.open("rb") as content:
            head = content.read(min(int.from_bytes(content.read(8), "little"), _LONGEST_HEAD))
        return head.startswith(b"{") and f'"{_FORMAT}"'.encode() in head

    found = [file for file in sorted(folder.rglob("[!.]*")) if file.is_file() and is_run(file)]
    if len(found) != 1:
        names = f" ({', '.join(file.name for file in found)})" * bool(found)
        raise EttapError(
            f"The folder {str(folder)!r} holds {len(found)} runs{names}. Give the one file that "
            "the app or `ettap run` saved."
        )
    return found[0]


def load_outputs(path: StrPath) -> list[Outputs]:
    """`path` is that file, or a folder that holds one."""
    path = _the_run_in(Path(path)) if Path(path).is_dir() else path
    file = existing(path, "run", kinds=["run"])
    try:
        stored: Any = safetensors.safe_open(file, "pt")
        metadata = stored.metadata() or {}
        if metadata.get("format") != _FORMAT:
            raise ValueError("it holds other tensors")
        if metadata["version"] not in ("1", "2", "3", _VERSION):
            raise EttapError(f"{str(file)!r} has a newer format version. Upgrade ettap.")

        def value(entry: dict[str, Any]) -> Any:
            if "tensor" not in entry:
                return entry["value"]
            tensor = stored.get_tensor(entry["tensor"])
            order = entry.get("dim_order", range(tensor.dim()))
            # The copy is aligned, and so gives PyTorch's kernels the same last bits.
            return tensor.permute([order.index(dim) for dim in range(tensor.dim())]).clone()

        def lazily(entries: dict[str, Any]) -> LazyTensors[str]:
            return LazyTensors({name: partial(value, entry) for name, entry in entries.items()})

        calls = [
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
        wide = metadata.get("wide_sums", "")
        keeping = metadata.get("keeps_subnormals", wide)  # Before version 4: as x86 does both.
        for call in calls:
            call.device = metadata.get("device", "")
            call.half_precision = HalfPrecision(frozenset(wide.split()), frozenset(keeping.split()))
        return calls
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise EttapError(
            f"{str(file)!r} cannot be read as a run ({first_line(error)}). Give a whole file that "
            "`ettap run --outputs`, ettap.run(..., save_outputs=) or the app wrote."
        ) from error
