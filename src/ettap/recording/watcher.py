"""The watcher, which follows each lowering through ExecuTorch's functions and changes nothing."""

import contextlib
import contextvars
import copy
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor

from ettap import _upstream
from ettap._upstream import pytree
from ettap.errors import StageError, first_line
from ettap.lowering.failure import does_not_lower
from ettap.lowering.lowering import fresh_config
from ettap.lowering.recorded import (
    EXPORT_LLM,
    QUALCOMM_LLAMA,
    RecordedLowering,
    Step,
    TorchState,
    by_method,
    checksum_of,
    kept_program,
    weights_of,
)
from ettap.partitioner_wrappers.relowering import WholeModule
from ettap.recording.edits import interface_of, name_the_outputs, outline_of
from ettap.recording.exports import Exports, Hook
from ettap.recording.hooks import Call, listening
from ettap.workers.users_code import patches_in_place

MOST_CALLS = 16


def not_followed(trouble: str) -> str:
    return (
        f"ettap could not follow this export ({trouble}). Save the model with torch.export.save, "
        "and diagnose that file."
    )


class KnownCrash(SystemExit):
    """Ends a command in place of a step that is known to kill its process."""

    def __init__(self, cause: str) -> None:
        super().__init__(1)
        self.error = StageError(f"It crashed with {cause}.", "lowering")


class WatchedProcess:
    """The process that is watched, if no ettap waits outside it."""

    _count = 0

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """Is entered around each step that runs native code."""
        return contextlib.nullcontext()

    def next_number(self) -> int:
        """Of the next lowering that reaches a partitioner."""
        return self._count + 1

    def take_number(self) -> int:
        self._count += 1
        return self._count


class Watcher:
    """Keeps each lowering that it hears of. Subclasses act at its steps.

    Passes and backends export and lower too. Only the outermost calls are the user's.

    Attributes:
        trouble: What went wrong in watching. The user's code never gets that as an exception.
    """

    def __init__(
        self, exports: Exports | None = None, process: WatchedProcess | None = None
    ) -> None:
        self._process = process or WatchedProcess()
        self.trouble: str | None = None
        self.exports, self.has_used_the_runtime = exports or Exports(), False
        self._finished: list[RecordedLowering] = []
        self._unfinished: dict[int, RecordedLowering] = {}
        self._calls = defaultdict[tuple[int, str], list[list[Any]]](list)
        """The first calls of each method on the runtime, by how many lowerings came before."""
        self._of = weakref.WeakKeyDictionary[EdgeProgramManager, RecordedLowering]()
        self._outlines = weakref.WeakKeyDictionary[EdgeProgramManager, Any]()
        self._wholes = weakref.WeakKeyDictionary[LoweredBackendModule, RecordedLowering]()
        self._on_partitioning: Callable[[EdgeProgramManager], None] | None = None
        self._is_inside = contextvars.ContextVar("inside a watched function", default=False)
        self._hooks: dict[str, Hook] = {
            **self.exports.hooks(),
            "to_edge": self._to_edge,
            "to_edge_and_lower": self._to_edge_and_lower,
            "transform": self._transform,
            "to_backend": self._to_backend,
            "to_executorch": self._to_executorch,
            "whole_to_backend": self._whole_to_backend,
            "whole_to_program": self._whole_to_program,
        }

    def shown(self, recording: RecordedLowering) -> None:
        """A lowering is about to be partitioned for the first time."""

    def partitioning(self, recording: RecordedLowering) -> None:
        """The same, or for a later time. `recording` has the steps that are about to be taken."""

    def emitting(self, recording: RecordedLowering) -> None:
        """A lowering is about to become a program."""

    def partitioner_for(self, number: int, method: str, given: Partitioner) -> Partitioner:
        """The one to use in the lowering of that number."""
        return given

    @property
    def has_finished_any(self) -> bool:
        return bool(self._finished)

    def lowerings(self) -> list[RecordedLowering]:
        """Those that made a program or failed. Without any, those that reached a partitioner."""

        def with_calls(position: int, recording: RecordedLowering) -> RecordedLowering:
            calls = defaultdict[str, list[Any]](list)
            for (before, method), made in self._calls.items():
                calls[method] += made if before > position else []
            return replace(recording, calls=dict(calls))

        found = self._finished or self._unfinished.values()
        return [with_calls(*each) for each in enumerate(found)]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with listening(self.hear), contextlib.closing(self.exports):
            yield

    def hear(self, event: str, call: Call, arguments: dict[str, Any]) -> Any:
        """A `Listener`."""
        if event == "to_backend" and self._is_inside.get() and (tell := self._on_partitioning):
            self._on_partitioning = None
            self._quietly(lambda: tell(arguments["self"]))
        if self._is_inside.get():
            return call()
        if "positional" in arguments:
            return self._run(event, call, *arguments["positional"])
        return (
            self._outermost(hook, call, arguments) if (hook := self._hooks.get(event)) else call()
        )

    def _outermost(self, hook: Hook, call: Call, arguments: dict[str, Any]) -> Any:
        results: list[Any] = []
        errors: list[Exception] = []

        def once() -> Any:
            if not results and not errors:
                try:
                    results.append(call())
                except Exception as error:
                    errors.append(error)
            if errors:
                raise errors[0]
            return results[0]

        token = self._is_inside.set(True)
        try:
            self._quietly(lambda: hook(once, arguments), but=errors)
            return once()
        finally:
            self._is_inside.reset(token)

    def _quietly(self, work: Call, but: list[Exception] | None = None) -> None:
        try:
            work()
        except Exception as error:
            if error not in (but or ()):
                self.trouble = self.trouble or first_line(error)

    def _made(self, call: Call, recording: Callable[[], RecordedLowering]) -> Any:
        def note(failure: StageError) -> None:
            self._finished.append(replace(recording(), outcome=failure, patches=patches_in_place()))

        try:
            with self._process.guard():
                return call()
        except KnownCrash as crash:
            note(crash.error)
            raise
        except Exception as error:
            note(does_not_lower(error))
            raise

    def _note(self, edge: EdgeProgramManager, recording: RecordedLowering) -> None:
        self._of[edge] = recording
        if recording.edges:
            self._unfinished[recording.number] = recording
            self._outlines[edge] = outline_of(edge)

    def _seen_as_it_is(self, edge: EdgeProgramManager) -> None:
        """What a watched step has done to its argument is no edit of the user's."""
        if edge in self._outlines:
            self._outlines[edge] = outline_of(edge)

    def _so_far(self, edge: EdgeProgramManager) -> RecordedLowering | None:
        """An edit in place, such as `quantize_output`, cannot be replayed. Its result is kept."""
        recording, before = self._of.get(edge), self._outlines.get(edge)
        if recording and before and outline_of(edge) not in (before, None):
            self._note(edge, recording := _starting_at(edge, recording))
        return recording

    def _opened(self, arguments: Mapping[str, Any]) -> RecordedLowering:
        programs = by_method(arguments["programs"], ["forward"])
        exports = {name: self.exports.behind(program) for name, program in programs.items()}
        callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        exporter = next((name for name in (EXPORT_LLM, QUALCOMM_LLAMA) if name in callers), "")
        return RecordedLowering(exports, copy.copy(arguments["compile_config"]), exporter=exporter)

    def _with_edges(
        self, edge: EdgeProgramManager, recording: RecordedLowering | None
    ) -> RecordedLowering:
        if recording and recording.edges:
            return recording
        started = _with_graphs_of(edge, recording or RecordedLowering({}))
        recording = replace(started, number=self._process.take_number())
        self.shown(recording)
        return recording

    def _to_edge(self, call: Call, arguments: dict[str, Any]) -> None:
        recording = self._opened(arguments)
        self._note(self._made(call, lambda: recording), recording)

    def _to_edge_and_lower(self, call: Call, arguments: dict[str, Any]) -> None:
        recording, passes = self._opened(arguments), arguments["transform_passes"]
        lists = by_method(arguments["partitioner"] or [], recording.methods)
        steps = tuple(
            Step({name: copy.copy(each[i]) for name, each in lists.items() if i < len(each)})
            for i in range(max(map(len, lists.values()), default=0))
        )
        passes = () if passes is None else (passes,)
        recording = replace(recording, passes=passes, steps=steps, is_by_to_edge=False)
        if steps:
            arguments["partitioner"] = {
                name: [self.partitioner_for(self._process.next_number(), name, one) for one in each]
                for name, each in lists.items()
            }

        def on_partitioning(edge: EdgeProgramManager) -> None:
            nonlocal recording
            recording = self._with_edges(edge, recording)
            self.partitioning(recording)

        self._on_partitioning = on_partitioning
        try:
            self._note(self._made(call, lambda: recording), recording)
        finally:
            self._on_partitioning = None

    def _transform(self, call: Call, arguments: dict[str, Any]) -> None:
        edge, passes = arguments["self"], arguments["passes"]
        if (before := self._so_far(edge)) is None:
            return
        after = replace(before, passes=(*before.passes, passes))
        if before.edges:
            after = replace(before, steps=(*before.steps, Step(passes=passes)))
            self._of[edge] = replace(before, steps=(*before.steps, Step({}, passes, True)))
        interfaces = _interfaces(edge)
        result = self._made(call, lambda: after)
        # Such a pass, as QuantizeInputs, works on the user's own program whichever it is given.
        is_retyped = before.edges and _interfaces(result) != interfaces
        self._note(result, _starting_at(result, after) if is_retyped else after)
        self._seen_as_it_is(edge)

    def _to_backend(self, call: Call, arguments: dict[str, Any]) -> None:
        before = self._with_edges(arguments["self"], self._so_far(arguments["self"]))
        given = by_method(arguments["partitioner"], before.methods)
        step = Step({name: copy.copy(one) for name, one in given.items()})
        after = replace(before, steps=(*before.steps, step))
        self.partitioning(after)
        arguments["partitioner"] = {
            name: self.partitioner_for(before.number, name, one) for name, one in given.items()
        }
        self._note(self._made(call, lambda: after), after)
        self._seen_as_it_is(arguments["self"])

    def _to_executorch(self, call: Call, arguments: dict[str, Any]) -> None:
        before = self._with_edges(arguments["self"], self._so_far(arguments["self"]))
        after = replace(before, backend_config=fresh_config(arguments["config"]))
        self.emitting(after)
        self._finished.append(replace(after, outcome=self._made(call, lambda: after)))

    def _whole_to_backend(self, call: Call, arguments: dict[str, Any]) -> None:
        """It gets its number with its program, since it may become a part of another model."""
        program = arguments["edge_program"]
        exports = (
            each.exports[name]
            for edge, each in self._of.items()
            for name in each.exports
            if edge.exported_program(name) is program
        )
        edge = kept_program(program, is_functional=True)
        spec = DelegationSpec(arguments["backend_id"], arguments["compile_specs"])
        recording = RecordedLowering(
            {"forward": export} if (export := next(exports, None)) else {},
            _upstream.unchecked_config(),
            edges={"forward": edge},
            checksum=checksum_of(weights_of([edge])),
            patches=patches_in_place(),
            steps=(Step({"forward": WholeModule(spec)}),),
        )
        self._wholes[self._made(call, lambda: recording)] = recording
        self._unfinished[recording.number] = recording

    def _whole_to_program(self, call: Call, arguments: dict[str, Any]) -> None:
        if (before := self._wholes.pop(arguments["self"], None)) is None:
            return
        config = None
        if (planner := arguments["memory_planning"]) is not None:
            config = fresh_config(ExecutorchBackendConfig(memory_planning_pass=planner))
        after = replace(before, number=self._process.take_number(), backend_config=config)
        self.emitting(after)
        self._made(call, lambda: after)
        self._finished.append(after)

    def _run(self, event: str, call: Call, owner: Any, *given: Any) -> Any:
        self.has_used_the_runtime = True
        if event != "load":
            method = owner.method_meta().name() if event == "run" else "forward"
            method, *inputs = given if event == "run_named" else (method, *given)
            if inputs and len(seen := self._calls[len(self._finished), method]) <= MOST_CALLS:
                copies = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), inputs[0])
                seen.append(pytree.tree_leaves(copies))
        with self._process.guard():
            return call()


def _interfaces(edge: EdgeProgramManager) -> list[Any]:
    return [interface_of(edge.exported_program(name)) for name in _upstream.methods_in_order(edge)]


def _starting_at(edge: EdgeProgramManager, recording: RecordedLowering) -> RecordedLowering:
    """The recording, with the graphs as they are now in place of all steps so far."""
    kept = _with_graphs_of(edge, recording)
    for program in kept.edges.values():
        name_the_outputs(program)
    return replace(kept, steps=())


def _with_graphs_of(edge: EdgeProgramManager, recording: RecordedLowering) -> RecordedLowering:
    edges = {
        name: kept_program(edge.exported_program(name), is_functional=True)
        for name in _upstream.methods_in_order(edge)
    }
    return replace(
        recording,
        edges=edges,
        checksum=checksum_of(weights_of(edges.values())),
        torch_state=TorchState.now(),
        patches=patches_in_place(),
        constant_methods=_upstream.constant_methods_of(edge),
    )
