"""`ettap.run`."""

import hashlib
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager, schema

from ettap import _upstream
from ettap._files import StrPath, existing, replacing, writable
from ettap.devtools.record.describe import describe
from ettap.devtools.record.etrecord import load_record
from ettap.devtools.record.inputs import (
    Call,
    Inputs,
    flat_calls,
    laid_out,
    misplaced,
    slots_of_graph,
    slots_of_plan,
)
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.record.plans import plan_of
from ettap.devtools.run.etdump import debug_buffer_size, seal
from ettap.devtools.run.expose import expose_taps
from ettap.devtools.run.host import Job, run_job
from ettap.errors import EttapError, EttapWarning, RunError, first_line

Program = ExecutorchProgramManager | bytes | StrPath

_BUFFER_FULL = "debug buffer"
_LARGEST_DEBUG_BUFFER = 2**32


class Outputs(list[Any]):
    """The outputs of one call, as the runtime's `execute` returns them.

    Attributes:
        taps: Each observed value by its node's name, if they were brought home as outputs.
    """

    def __init__(self, outputs: Iterable[Any], taps: Mapping[str, torch.Tensor]) -> None:
        super().__init__(outputs)
        self.taps = dict(taps)


def run(
    program: Program,
    inputs: Inputs,
    *,
    etdump: StrPath | None = None,
    debug_buffer: StrPath | None = None,
    taps_as_outputs: bool = False,
    etrecord: StrPath | None = None,
    method: str = "forward",
    timeout: float | None = None,
) -> Any:
    """Run a program on the ExecuTorch runtime, in a child process.

    Args:
        program: The result of `to_executorch()`, or a .pte as a path or as bytes.
        inputs: A tuple for one call, or a list of tuples for calls in order on one loaded program.
        etdump: Where to write the ETDump. It goes together with `debug_buffer`.
        debug_buffer: Where to write the tensors that the ETDump points to.
        taps_as_outputs: Bring every observed value home in `.taps`. This works for any dtype.
        etrecord: The record of a .pte, which `taps_as_outputs` needs in order to find its taps.
        method: The method to call.
        timeout: The most seconds to wait for the runtime.

    Returns:
        The `Outputs` of the call, or a list of them if `inputs` is a list.

    Raises:
        EttapError: If the inputs do not fit, or the runtime fails, crashes or runs out of time.
    """
    if (etdump is None) != (debug_buffer is None):
        raise EttapError(
            "Give both etdump= and debug_buffer=: the dump only points to its tensors."
        )
    files = [writable(path) for path in (etdump, debug_buffer) if path is not None]
    if files and taps_as_outputs:
        raise EttapError("Taps come home in an ETDump or as outputs. Ask for one of the two.")
    if files and files[0].resolve() == files[1].resolve():
        raise EttapError("etdump= and debug_buffer= name the same file. Give two names.")

    pte, emitted = _read(program)
    plan = plan_of(emitted, method)
    has_graph = isinstance(program, ExecutorchProgramManager) and method in program.methods
    slots = slots_of_graph(program.exported_program(method)) if has_graph else slots_of_plan(plan)  # type: ignore[union-attr]
    calls = flat_calls(inputs, slots)
    for slot in misplaced(calls, slots):
        warnings.warn(
            f"Input {slot.name!r} is not in the memory layout that the program was exported with "
            f"(dim order {slot.dim_order}). ettap converted it; your application must do so too.",
            EttapWarning,
            stacklevel=2,
        )
    calls = [laid_out(call, slots) for call in calls]

    with Session(program, pte, method, timeout) as session:
        if files:
            results = session.dump(calls, debug_buffer_size(plan, len(calls)), *files)
        else:
            if taps_as_outputs:
                session.expose(_manifest(program, pte, method, etrecord))
            results = session.call(calls)
    return results[0] if isinstance(inputs, tuple) else results


class Session:
    """A program laid out in a scratch folder. Each run loads it afresh."""

    def __init__(
        self, program: Program, pte: bytes, method: str, timeout: float | None = None
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="ettap-")
        self._folder = Path(self._scratch.name)
        self._pte = pte
        self._names: list[str] = []
        if isinstance(program, ExecutorchProgramManager):
            program.write_tensor_data_to_file(self._scratch.name)
        data = sorted(self._folder.glob("*.ptd"))
        if len(data) > 1:
            raise EttapError("The runtime's Python API takes one .ptd file. Use one constant tag.")
        self._job = Job(self._folder / "m.pte", method, [], next(iter(data), None), timeout=timeout)
        self._job.program.write_bytes(pte)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scratch.cleanup()

    def expose(self, manifest: Manifest) -> None:
        """From now on, runs bring the observed values home as outputs."""
        self._names = [name for _, _, name in manifest.observed()]
        self._job.program.write_bytes(expose_taps(self._pte, manifest))

    def call(self, calls: list[Call], debug_buffer_size: int = 0) -> list[Outputs]:
        job = replace(self._job, calls=calls, debug_buffer_size=debug_buffer_size)
        results = run_job(job, self._folder)
        own = len(results[0]) - len(self._names)
        return [Outputs(r[:own], dict(zip(self._names, r[own:], strict=True))) for r in results]

    def dump(self, calls: list[Call], size: int, etdump: Path, debug_buffer: Path) -> list[Outputs]:
        try:
            results = self.call(calls, size)
        except RunError as error:
            # How often a loop's body runs is not in the graph.
            if _BUFFER_FULL not in str(error) or size * 4 > _LARGEST_DEBUG_BUFFER:
                raise
            return self.dump(calls, size * 4, etdump, debug_buffer)
        seal(self._folder / "debug_buffer", etdump=self._folder / "etdump", pte=self._pte)
        with replacing(etdump) as new_etdump, replacing(debug_buffer) as new_buffer:
            shutil.move(self._folder / "etdump", new_etdump)
            shutil.move(self._folder / "debug_buffer", new_buffer)
        return results


def _read(program: Program) -> tuple[bytes, schema.Program]:
    if isinstance(program, ExecutorchProgramManager):
        return program.buffer, program.executorch_program
    if isinstance(program, bytes | bytearray):
        pte, name = bytes(program), "These bytes"
    elif isinstance(program, str) or hasattr(program, "__fspath__"):
        pte, name = existing(program, "program").read_bytes(), repr(str(program))
    else:
        raise EttapError(
            f"Cannot run a {type(program).__name__}. Give a .pte, or what to_executorch returns."
        )
    try:
        if pte[4:6] != b"ET":
            raise ValueError("it does not start like one")
        return pte, _upstream.read_pte(pte).program
    except Exception as error:
        raise EttapError(
            f"{name} cannot be read as an ExecuTorch program ({first_line(error)}). "
            "Give a whole .pte file."
        ) from error


def _manifest(program: Program, pte: bytes, method: str, etrecord: StrPath | None) -> Manifest:
    if isinstance(program, ExecutorchProgramManager):
        return describe(program, method).manifest
    if etrecord is None:
        raise EttapError("A .pte does not say where its taps are. Pass its record as etrecord=.")
    manifest = load_record(etrecord).manifest
    if (manifest.program_sha256, manifest.method) != (hashlib.sha256(pte).hexdigest(), method):
        raise EttapError(
            f"{str(etrecord)!r} is the record of another program or method. Save the .pte and the "
            "record from the same lowering."
        )
    return manifest
