"""From a stored lowering back to a recorded one: by its code if that may run, or by its data."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.backend.partitioner import DelegationSpec
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram

from ettap._files import scratch
from ettap._logs import logs_hidden
from ettap._upstream import copy_without_weights, pickling, pytree
from ettap.backends import backend_for
from ettap.errors import ErrorSite, EttapError, NodeAtHand, StageError, first_line
from ettap.etrecord.etrecord import load_record
from ettap.etrecord.facts import StoredFacts, StoredProgram
from ettap.etrecord.manifest import Manifest, Record
from ettap.lowering.lowering import NoDelegate
from ettap.lowering.recorded import Export, RecordedLowering, Step
from ettap.lowering.tapped import TappedProgram
from ettap.model.exported import load_pt2
from ettap.partitioner_wrappers.relowering import WholeModule
from ettap.passes.graph.nodes import all_operators
from ettap.recording.file import FileContent, is_of_this_account
from ettap.recording.format import (
    StoredFailure,
    StoredGraph,
    StoredLowering,
    StoredMethod,
    StoredPte,
)
from ettap.recording.storing import versions
from ettap.targets.runtime import load_kernels
from ettap.workers.imports import WorkerImports
from ettap.workers.serializer import TensorTable

_NOT_TRUSTED = (
    "Another account made this recording, so its code is not run. If you trust its maker, pass "
    "--trust (trust=True)."
)
_NO_MODULE = (
    "The module itself was not run, so the export was checked only on the recorded inputs, and a "
    "quantizer's own passes not at all."
)
_DEFINED_BY = {
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
    "torchao": "torchao.quantization",
    "quantized_decomposed": "executorch.exir.passes._quant_patterns_and_replacements",
    "coreml": "executorch.examples.models.llama.source_transformation.sdpa",
    "coreai": "coreai_torch",
    "mlx": "executorch.backends.mlx.custom_ops",
    "cortex_m": "executorch.backends.cortex_m.ops.operators",
    "et_vk": "executorch.backends.vulkan.custom_ops_lib",
}
"""The modules that define the operators of a namespace, which a graph's data may have."""
_BACKENDS_IN_USE: list[type] = []
"""ExecuTorch finds a user's backend only while its class is alive."""


def opened_lowering(content: FileContent, position: int, *, trust: bool) -> RecordedLowering:
    stored = content.lowerings[position]
    if stored.error:
        raise EttapError(stored.error)
    for method in stored.methods.values():
        for backend_id in method.backends:
            backend_for(backend_id).set_up()
    opener = _Opener(stored, _obstacle(stored, trust))
    return replace(opener.lowering(), file_digest=f"{content.digest} {position}")


def _obstacle(stored: StoredLowering, trust: bool) -> str:
    """Why none of its code can be used, if so."""
    if other := [f"{name} {v}" for name, v in stored.versions.items() if versions().get(name) != v]:
        return f"This recording's code needs {' and '.join(other)}. Install that, or record again."
    return "" if trust or is_of_this_account(stored) else _NOT_TRUSTED


class _Opener:
    """Reads one lowering. Each section of code that cannot be used has data in its place."""

    def __init__(self, stored: StoredLowering, obstacle: str) -> None:
        self._stored, self._obstacle = stored, obstacle
        self._table = TensorTable(stored=stored.memory)

    def _section(self, name: str) -> tuple[Any, str]:
        """Its value, or else None and the reason."""
        if self._obstacle:
            return None, self._obstacle
        if (why := self._stored.left_out.get(name)) is None:
            try:
                return self._table.loads(self._stored.code[name]), ""
            except Exception as error:
                return None, (
                    f"The recording's {name} cannot be read here ({first_line(error)}). Install "
                    "the packages that the export used."
                )
        return None, (
            f"The export's {name} could not be pickled ({why}). Use ettap.capture() in the script, "
            "or keep that object out of them."
        )

    def lowering(self) -> RecordedLowering:
        stored = self._stored
        load_kernels()
        if imports := self._section("imports")[0]:
            WorkerImports(**imports).load()
        self._section("operators")
        (graphs, no_graphs), (steps, no_steps) = self._section("graphs"), self._section("steps")
        modules, no_modules = self._section("modules") if graphs else (None, no_graphs)
        references = (self._section("references")[0] if graphs else None) or {}
        backends, fields = steps if graphs and steps else ([], self._stand_ins())
        _BACKENDS_IN_USE.extend(backends)
        exports, tapped, edges = {}, dict[str, TappedProgram | StageError](), {}
        for name, method in stored.methods.items():
            if build := self._tapped(method, references.get(name)):
                tapped[name] = build
            if export := self._export(method, graphs and graphs[0].get(name), bool(graphs)):
                exports[name] = export
                if modules:
                    module, origin, settings = modules[name]
                    exports[name] = replace(export, module=module, origin=origin, settings=settings)
                elif method.module_calls or method.float_model:
                    note = f"{_NO_MODULE} {'' if self._obstacle else no_modules}".rstrip()
                    exports[name] = replace(export, notes=(*export.notes, note))
            if not graphs and isinstance(build, TappedProgram):
                edges[name] = self._with_example(
                    copy_without_weights(build.record.reference), method
                )
            if not (graphs or name in exports or name in edges):
                raise EttapError(
                    f"The recording has no graph of {name} that opens here. {no_graphs}"
                )
        return RecordedLowering(
            exports,
            edges=graphs[1] if graphs else edges,
            number=stored.number,
            outcome=_program(stored.program) if stored.program else _failure(stored.failure),
            calls={name: list(map(self._values, m.calls)) for name, m in stored.methods.items()},
            tapped=tapped,
            obstacle=no_graphs or no_steps,
            **fields,
        )

    def _stand_ins(self) -> dict[str, Any]:
        """Steps that are never taken. They tell the backends and what was asked of them."""
        stored, steps = self._stored, list[Step]()
        for name, method in stored.methods.items():
            own = [WholeModule(DelegationSpec(each, [])) for each in method.backends]
            steps += (Step({name: each}) for each in own or [NoDelegate()])
        planner = MemoryPlanningPass(share_mutable_buffers=stored.shares_buffers)
        config = ExecutorchBackendConfig(memory_planning_pass=planner)
        return {
            "steps": tuple(steps),
            "constant_methods": stored.constants,
            "backend_config": config,
        }

    def _export(self, method: StoredMethod, pickled: Any, has_graphs: bool) -> Export | None:
        program, float_program = pickled or (None, None)
        if not has_graphs:
            program = self._with_example(self._graph(method.exported, load_pt2), method)
            float_program = self._graph(method.float_model, load_pt2)
        if program is None:
            return None
        run = [
            list(map(self._values, each)) for each in (method.module_calls, method.module_outputs)
        ]
        return Export(
            program,
            buffer_addresses=method.buffer_addresses,
            float_program=float_program,
            module_run=(run[0], run[1]) if method.module_calls else None,
            notes=tuple(method.notes),
        )

    def _with_example(self, program: Any, method: StoredMethod) -> Any:
        if program is not None and method.example is not None:
            with contextlib.suppress(
                ValueError
            ):  # They do not fit a graph that a pass has changed.
                values = self._values(method.example)
                program.example_inputs = pytree.tree_unflatten(values, program.call_spec.in_spec)
        return program

    def _tapped(self, method: StoredMethod, pickled: Any) -> TappedProgram | StageError | None:
        if (own := method.tapped) is None:
            return _failure(method.tapped_failure)
        reference, specs = pickled or (self._graph(own.etrecord, _reference_in), {})
        if reference is None:
            return None
        record = Record(Manifest.from_dict(own.manifest), reference)
        names = set(own.asked), set(own.settled), set(own.spared)
        return TappedProgram(_program(own.program), record, *names, own.budget, own.notices, specs)

    def _graph(
        self, stored: StoredGraph | None, load: Callable[[Path], ExportedProgram]
    ) -> ExportedProgram | None:
        """None if there is none, or it needs an operator that is not defined here."""
        if stored is None:
            return None
        with scratch() as folder, logs_hidden():
            (path := folder / "graph.pt2").write_bytes(stored.file.numpy().data)
            for module in _modules_needed_by(path):
                with contextlib.suppress(Exception):
                    importlib.import_module(module)
            try:
                program = load(path)
            except EttapError:
                return None
        for name, description in stored.weights.items():
            table = program.state_dict if name in program.state_dict else program.constants
            table[name] = self._table.tensor(*description)
        return program

    def _values(self, values: list[Any]) -> list[Any]:
        return [self._table.tensor(*x) if isinstance(x, tuple) else x for x in values]


def _modules_needed_by(graph: Path) -> list[str]:
    data = graph.read_bytes()
    return [module for name, module in _DEFINED_BY.items() if f".{name}.".encode() in data]


def _reference_in(etrecord: Path) -> ExportedProgram:
    reference = load_record(etrecord).reference
    if any(pickling.is_undefined(node.target) for node in all_operators(reference.graph_module)):
        raise EttapError("It needs an operator that is not defined here.")
    return reference


def _program(stored: StoredPte) -> StoredProgram:
    def facts(data: dict[str, Any]) -> StoredFacts:
        sources = {digest: bytes.fromhex(text) for digest, text in data["compiled_from"].items()}
        return replace(StoredFacts(**data), compiled_from=sources)

    return StoredProgram(stored.pte, stored.ptd, {n: facts(f) for n, f in stored.facts.items()})


def _failure(stored: StoredFailure | None) -> StageError | None:
    if stored is None:
        return None
    error = StageError(stored.message, stored.stage, stored.said)
    if stored.site:
        is_in_a_backend, partition, nodes = stored.site
        error.site = ErrorSite(is_in_a_backend, partition, tuple(NodeAtHand(*n) for n in nodes))
    return error
