"""From a recorded lowering to its stored form."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap import _upstream
from ettap._files import is_out_of_space, scratch
from ettap._logs import logs_hidden
from ettap._upstream import pytree
from ettap.backends import backend_of
from ettap.errors import EttapError, StageError, first_line
from ettap.etrecord.etrecord import write_record
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.pte import size_of, stored
from ettap.lowering.lowering import Lowering, NoDelegate
from ettap.lowering.planning import asks_to_share
from ettap.lowering.recorded import Export, RecordedLowering
from ettap.lowering.tapped import TappedProgram, TapRequest, tapped_program
from ettap.model.exported import ExportedModel
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.recording.format import (
    StoredFailure,
    StoredGraph,
    StoredLowering,
    StoredMethod,
    StoredPte,
    StoredTapped,
)
from ettap.recording.methods import (
    usable_export,
    with_float_program,
    with_own_inputs,
    with_runnable_module,
)
from ettap.recording.secrets import hidden, hidden_in, own_secrets
from ettap.recording.watcher import KnownCrash
from ettap.workers.imports import WorkerImports
from ettap.workers.serializer import TensorTable, as_tensor, is_plain
from ettap.workers.shared_value import users_backends, users_operators

STEPS = (
    "compile_config",
    "passes",
    "is_by_to_edge",
    "constant_methods",
    "torch_state",
    "patches",
    "steps",
    "backend_config",
    "exporter",
)
"""The fields of a `RecordedLowering` that are pickled together."""


Builds = Mapping[str, TappedProgram | StageError]


def versions() -> dict[str, str]:
    python = ".".join(map(str, sys.version_info[:2]))
    return {"python": python} | {name: version(name) for name in ("torch", "torchao", "executorch")}


def described(recording: RecordedLowering) -> str:
    used = (unwrapped(p) for step in recording.steps for p in step.partitioners.values())
    names = " and ".join(dict.fromkeys(type(p).__name__ for p in used)) or "no partitioner"
    modules = (export.module for export in recording.exports.values())
    classes = dict.fromkeys(f"{type(each).__name__}: " for each in modules if each is not None)
    outcome = recording.outcome
    end = "not finished" if outcome is None else ""
    if isinstance(outcome, StageError):
        end = f"fails ({outcome.said.splitlines()[0][:100]})"
    elif outcome is not None:
        end = f"{size_of(outcome):,} bytes"
    return f"{next(iter(classes), '')}{', '.join(recording.methods)}, with {names}; {end}"


def tapped_builds(
    recorded: RecordedLowering,
    request: TapRequest,
    methods: list[str],
    guard: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    early: Builds | None = None,
) -> Builds:
    """For each method its build, or how that failed. `early` has those that are made already."""
    if isinstance(recorded.outcome, StageError):
        return {}
    builds = dict(early or {})
    for name in methods:
        lowering, build = (
            Lowering.of(recorded, name, edge := recorded.edges[name]),
            builds.get(name),
        )
        try:
            while build is None or (isinstance(build, TappedProgram) and build.has_new_twins):
                lowering.backend.set_up()
                with guard(), logs_hidden():
                    own = replace(request, twins=build.twins if build else {})
                    build = tapped_program(lowering, name, edge, own)
            builds[name] = build
        except StageError as error:
            builds[name] = error
        except KnownCrash as crash:
            builds[name] = crash.error
        except EttapError:  # A question will meet it again, and can say it.
            builds.pop(name, None)
    return builds


def stored_lowering(recorded: RecordedLowering, tapped: Callable[[], Builds]) -> StoredLowering:
    """`tapped` gives the builds with taps. It is called last, since it may wait for them."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), logs_hidden():
        return _Storer(recorded).lowering(tapped)


class _Storer:
    """Makes the stored form of one lowering, with one table for all its tensors."""

    def __init__(self, recorded: RecordedLowering) -> None:
        self._recorded, self._table = recorded, TensorTable()
        self._secrets = own_secrets()
        self._exports: dict[str, Export] = {}
        self._code, self._left_out = dict[str, Tensor](), dict[str, str]()

    def lowering(self, tapped: Callable[[], Builds]) -> StoredLowering:
        recorded, outcome = self._recorded, self._recorded.outcome
        methods = {name: self._method(name) for name in recorded.methods}
        program = self._pte(outcome) if isinstance(outcome, LoweredProgram) else None
        kinds = [type(unwrapped(p)) for step in recorded.steps for p in step.partitioners.values()]
        exports, imports = self._exports.items(), WorkerImports.of_this_process(kinds)
        graphs = (*recorded.edges.values(), *(each.program for _, each in exports))
        self._pickle(
            imports=vars(imports.with_the_operators_of(graphs)),
            operators=users_operators(),
            graphs=({n: (e.program, e.float_program) for n, e in exports}, dict(recorded.edges)),
            steps=(users_backends(), {name: getattr(recorded, name) for name in STEPS}),
            modules={name: (each.module, each.origin, each.settings) for name, each in exports},
        )
        references = {}
        for name, build in tapped().items():
            if isinstance(build, StageError):
                methods[name] = replace(methods[name], tapped_failure=self._failure(build))
            else:
                methods[name] = replace(methods[name], tapped=self._tapped(build))
                references[name] = build.record.reference, build.branch_specs
        self._pickle(references=references)
        constants = (recorded.constant_methods or {}).items()
        return StoredLowering(
            self._text(described(recorded)),
            recorded.number,
            program=program,
            failure=self._failure(outcome),
            methods=methods,
            constants={name: value for name, value in constants if type(value) is int},
            shares_buffers=asks_to_share(recorded.backend_config),
            versions=versions(),
            code=self._code,
            left_out=self._left_out,
            memory=self._table.memory,
        )

    def _pickle(self, **sections: Any) -> None:
        """Each by itself, so that one which cannot be pickled does not cost the others."""
        for name, value in sections.items():
            try:
                self._code[name] = as_tensor(hidden(self._table.dumps(value), self._secrets))
            except Exception as error:
                self._left_out[name] = self._text(first_line(error))

    def _method(self, name: str) -> StoredMethod:
        recorded, export = self._recorded, usable_export(self._recorded, name)
        model, _ = with_own_inputs(export.program, recorded.calls.get(name, ()))
        if is_exported := export is recorded.exports.get(name):
            export = self._exports[name] = with_float_program(
                with_runnable_module(export, model), model
            )
        calls, outputs = _module_run(replace(model, module=export.module))
        examples = export.program.example_inputs
        used = (p for p in recorded.partitioners(name) if not isinstance(p, NoDelegate))
        return StoredMethod(
            [backend_of(each).backend_id for each in used],
            self._graph(export.program if is_exported else None, torch.export.save),
            self._graph(export.float_program, torch.export.save),
            examples and self._values(pytree.tree_leaves(examples)),
            list(map(self._values, recorded.calls.get(name, ()))),
            list(map(self._values, calls)),
            list(map(self._values, outputs)),
            dict(export.buffer_addresses),
            list(map(self._text, export.notes)),
        )

    def _tapped(self, build: TappedProgram) -> StoredTapped:
        record, program = build.record, stored(build.program)

        def save(reference: ExportedProgram, path: Path) -> None:
            own = replace(record, reference=reference, calls=[[]])
            write_record(own, program.facts[record.manifest.method].delegate_map, path)

        return StoredTapped(
            self._pte(program),
            json.loads(json.dumps(record.manifest.to_dict())),
            self._graph(record.reference, save),
            *(sorted(build.asked), sorted(build.settled), sorted(build.spared)),
            build.budget,
            list(build.notices),
        )

    def _graph(
        self, program: ExportedProgram | None, save: Callable[[ExportedProgram, Path], None]
    ) -> StoredGraph | None:
        """None if its format cannot hold it."""
        if program is None:
            return None
        weights = {}
        try:
            bare = _upstream.with_plain_containers(program)
            for table in (bare.state_dict, bare.constants):
                for name, tensor in [item for item in table.items() if is_plain(item[1])]:
                    weights[name], empty = self._table.describe(tensor), tensor.new_empty(0)
                    is_parameter = isinstance(tensor, nn.Parameter)
                    table[name] = nn.Parameter(empty, False) if is_parameter else empty
            with scratch() as folder:
                save(bare, folder / "graph.pt2")
                return StoredGraph(as_tensor((folder / "graph.pt2").read_bytes()), weights)
        except Exception as error:
            if is_out_of_space(error):
                raise
            return None

    def _pte(self, program: LoweredProgram) -> StoredPte:
        own = stored(program)
        facts = {
            name: json.loads(json.dumps(vars(each), default=bytes.hex))
            for name, each in own.facts.items()
        }
        return StoredPte(own.pte, own.ptd, facts)

    def _values(self, values: list[Any]) -> list[Any]:
        def value(x: Any) -> Any:
            if isinstance(x, Tensor):
                return self._table.describe(x.detach().cpu().clone())
            return (
                self._text(x)
                if isinstance(x, str)
                else x
                if type(x) in (bool, int, float)
                else None
            )

        return list(map(value, values))

    def _failure(self, error: Any) -> StoredFailure | None:
        if not isinstance(error, StageError):
            return None
        return StoredFailure(
            self._text(str(error)),
            error.stage,
            self._text(error.said),
            json.loads(json.dumps(error.site)),
        )

    def _text(self, text: str) -> str:
        return hidden_in(text, self._secrets)


def _module_run(model: ExportedModel) -> tuple[list[list[Any]], list[list[Any]]]:
    """A single call is made twice, since export may have baked in what the first one changes."""
    calls = model.calls * 2 if len(model.calls) == 1 else model.calls
    with contextlib.suppress(EttapError):
        outputs = replace(model, calls=calls).run_module() or []
        plain = Tensor | bool | int | float | str | None
        if outputs and all(isinstance(value, plain) for call in outputs for value in call):
            return calls, outputs
    return [], []
