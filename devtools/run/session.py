"""A program made ready to run, on this machine or through a runner."""

import hashlib
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from executorch.exir import ExecutorchProgramManager, schema
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from ettap import _upstream
from ettap._files import StrPath, existing, replacing
from ettap.backends import backend_for
from ettap.devtools.record.inputs import Call, shape_at
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.record.plans import plan_of
from ettap.devtools.run.command import Command
from ettap.devtools.run.etdump import debug_buffer_size, read_etdump, seal
from ettap.devtools.run.expose import expose_taps
from ettap.devtools.run.host import Job, require_runtime, run_job
from ettap.devtools.run.results import Outputs
from ettap.errors import EttapError, RunError, first_line

Program: TypeAlias = ExecutorchProgramManager | bytes | StrPath

_BUFFER_FULL = "debug buffer"
_LARGEST_DEBUG_BUFFER = 2**32


@dataclass(frozen=True)
class Target:
    """Where programs run: through a runner, or else on the installed runtime."""

    runner: Command | None = None
    timeout: float | None = None


class Session:
    """A program laid out in a scratch folder. Each run loads it afresh."""

    def __init__(self, program: Program, method: str, target: Target) -> None:
        self._pte, emitted = _read(program)
        self.plan = plan_of(emitted, method)
        self.sha256 = hashlib.sha256(self._pte).hexdigest()
        self._runner = target.runner
        self._names: list[str] = []
        self._graph: tuple[Manifest, ExportedProgram] | None = None
        if self._runner is None:
            for backend_id in {delegate.id for delegate in self.plan.delegates}:
                require_runtime(backend_for(backend_id))

        self._scratch = tempfile.TemporaryDirectory(prefix="ettap-")
        self._folder = Path(self._scratch.name)
        if isinstance(program, ExecutorchProgramManager):
            program.write_tensor_data_to_file(self._scratch.name)
        data = sorted(self._folder.glob("*.ptd"))
        if len(data) > 1:
            raise EttapError("The runtime takes one .ptd file. Use one constant tag.")
        pte = self._folder / "model.pte"
        pte.write_bytes(self._pte)
        self._job = Job(pte, method, [], next(iter(data), None), timeout=target.timeout)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scratch.cleanup()

    def learn(self, manifest: Manifest, reference: ExportedProgram) -> None:
        """A runner returns bare bytes and makes one call at a time; the graph says what follows."""
        self._graph = manifest, reference

    def expose(self) -> None:
        """From now on, runs bring the observed values home as outputs. `learn` comes first."""
        assert self._graph is not None
        self._names = [name for _, _, name in self._graph[0].observed()]
        pte, self.plan = expose_taps(self._pte, self._graph[0])
        self._job.program.write_bytes(pte)

    def call(self, calls: list[Call], debug_buffer_size: int = 0) -> list[Outputs]:
        job = replace(self._job, calls=calls, debug_buffer_size=debug_buffer_size)
        if self._runner is None:
            results = run_job(job, self._folder)
        else:
            if len(calls) > 1 and self._graph and self._graph[1].graph_signature.buffers_to_mutate:
                raise EttapError(
                    "A runner is started anew for each call, so this model's mutable buffers "
                    "would not carry over. Give one call."
                )
            results = self._runner.run(job, self._folder, self.plan, self._shapes_at)
        own = len(results[0]) - len(self._names)
        return [
            Outputs(result[:own], dict(zip(self._names, result[own:], strict=True)), self.sha256)
            for result in results
        ]

    def dump(self, calls: list[Call], etdump: Path, debug_buffer: Path) -> list[Outputs]:
        size = debug_buffer_size(self.plan, len(calls))
        while True:
            try:
                results = self.call(calls, size)
                break
            except RunError as error:
                size *= 4  # How often a loop's body runs is not in the graph.
                if self._runner or _BUFFER_FULL not in str(error) or size > _LARGEST_DEBUG_BUFFER:
                    raise
        if self._runner and self._graph:  # Short files are refused now, and replace nothing.
            read_etdump(self._folder / "etdump", self._folder / "debug_buffer", self._graph[0])
        seal(self._folder / "debug_buffer", etdump=self._folder / "etdump", pte=self._pte)
        with replacing(etdump) as new_etdump, replacing(debug_buffer) as new_buffer:
            shutil.move(self._folder / "etdump", new_etdump)
            shutil.move(self._folder / "debug_buffer", new_buffer)
        return results

    def _shapes_at(self, call: Call) -> list[Sequence[int] | None]:
        if self._graph is None:
            return [None] * len(self.plan.outputs)
        reference = self._graph[1]
        by_name = {node.name: node for node in reference.graph.nodes}
        results = zip(
            reference.graph.output_node().args[0],
            reference.graph_signature.output_specs,
            strict=True,
        )
        returned: list[Any] = [n for n, spec in results if spec.kind != OutputKind.BUFFER_MUTATION]
        return shape_at(reference, call, [*returned, *(by_name[name] for name in self._names)])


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
