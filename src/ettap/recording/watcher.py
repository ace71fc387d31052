"""Follows each lowering through ExecuTorch's functions, and changes nothing of it."""

import contextlib
import contextvars
import copy
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from executorch import exir
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor

from ettap import _upstream
from ettap._upstream import pytree
from ettap.errors import EttapError, StageError, first_line
from ettap.lowering.background import Aside
from ettap.lowering.lowering import does_not_lower, fresh_config
from ettap.lowering.recorded import RecordedLowering, Step, by_method, checksum_of, kept_program
from ettap.partitioner_wrappers.relowering import WholeModule
from ettap.recording.edits import interface_of, name_the_outputs, outline_of
from ettap.recording.exports import Call, Exports
from ettap.recording.hooks import Hook, intercepted, intercepted_method

MOST_CALLS = 16
Guard = Callable[[], contextlib.AbstractContextManager[None]]

_OPEN = threading.Lock()
_INSIDE = contextvars.ContextVar("inside a watched function", default=False)


class Crash(BaseException):
    """Raised by a guard in place of a step that is known to kill the process."""


class Watcher:
    """Passes and backends export and lower too. Only the outermost calls are the user's.

    Attributes:
        finished: The lowerings that made a program or failed, in order.
        unfinished: The last state of each lowering that reached a partitioner, by its number.
        calls: The first calls of each method on the runtime, with how many lowerings preceded each.
        trouble: What went wrong in watching. The user's code never gets that as an exception.
    """

    def __init__(
        self, guard: Guard = contextlib.nullcontext, exports: Exports | None = None
    ) -> None:
        """`guard` is entered around each step that runs native code."""
        self.finished: list[RecordedLowering] = []
        self.unfinished: dict[int, RecordedLowering] = {}
        self.calls = defaultdict[tuple[int, str], list[list[Any]]](list)
        self.trouble: str | None = None
        self.is_open = self.has_used_the_runtime = False
        self._guard, self._exports, self._count = guard, exports or Exports(), 0
        self._of = weakref.WeakKeyDictionary[EdgeProgramManager, RecordedLowering]()
        self._outlines = weakref.WeakKeyDictionary[EdgeProgramManager, Any]()
        self._wholes = weakref.WeakKeyDictionary[LoweredBackendModule, RecordedLowering]()
        self._on_partitioning: Callable[[EdgeProgramManager], None] | None = None

    def shown(self, recording: RecordedLowering) -> None:
        """A lowering is about to be partitioned for the first time."""

    def partitioning(self, recording: RecordedLowering) -> None:
        """The same, or for a later time. `recording` has the steps that are about to be taken."""

    def tapped_ahead(
        self, recording: RecordedLowering, method: str, tap_budget: int
    ) -> Aside | None:
        """For `Lowering.tapped_already`."""
        return None

    def emitting(self, recording: RecordedLowering) -> None:
        """A lowering is about to become a program."""

    def partitioner_for(self, number: int, method: str, given: Partitioner) -> Partitioner:
        """The one to use in the lowering of that number."""
        return given

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if not _OPEN.acquire(blocking=False):
            raise EttapError("A capture is open already. Close that one first.")
        hooks: dict[Any, Hook] = {
            **self._exports.hooks(),
            exir.to_edge: self._to_edge,
            exir.to_edge_transform_and_lower: self._to_edge_and_lower,
            EdgeProgramManager.transform: self._transform,
            EdgeProgramManager.to_backend: self._to_backend,
            EdgeProgramManager.to_executorch: self._to_executorch,
            to_backend.dispatch(str): self._whole_to_backend,
            LoweredBackendModule.program: self._whole_to_program,
        }
        with contextlib.ExitStack() as stack:
            stack.callback(_OPEN.release)
            stack.callback(self._close)
            for function, hook in hooks.items():
                stack.enter_context(intercepted(function, functools.partial(self._outermost, hook)))
            for owner, name, hook in self._runtime_hooks():
                stack.enter_context(intercepted_method(owner, name, hook))
            self.is_open = True
            yield

    def _close(self) -> None:
        self._exports.close()
        self.is_open, self._exports = False, Exports()

    def _outermost(self, hook: Hook, call: Call, arguments: dict[str, Any]) -> Any:
        if _INSIDE.get():
            if hook == self._to_backend and (tell := self._on_partitioning):
                self._on_partitioning = None
                self._quietly(lambda: tell(arguments["self"]))
            return call()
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

        token = _INSIDE.set(True)
        try:
            self._quietly(lambda: hook(once, arguments), but=errors)
            return once()
        finally:
            _INSIDE.reset(token)

    def _quietly(self, work: Call, but: list[Exception] | None = None) -> None:
        try:
            work()
        except Exception as error:
            if error not in (but or ()):
                self.trouble = self.trouble or first_line(error)

    def _made(self, call: Call, recording: Callable[[], RecordedLowering]) -> Any:
        try:
            with self._guard():
                return call()
        except Crash as crash:
            self.finished.append(replace(recording(), outcome=StageError(str(crash), "lowering")))
            raise
        except Exception as error:
            self.finished.append(replace(recording(), outcome=does_not_lower(error)))
            raise

    def _note(self, edge: EdgeProgramManager, recording: RecordedLowering) -> None:
        self._of[edge] = recording
        if recording.edges:
            self.unfinished[recording.number] = recording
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
        exports = {name: self._exports.behind(program) for name, program in programs.items()}
        return RecordedLowering(exports, copy.copy(arguments["compile_config"]))

    def _with_edges(
        self, edge: EdgeProgramManager, recording: RecordedLowering | None
    ) -> RecordedLowering:
        if recording and recording.edges:
            return recording
        self._count += 1
        started = _with_graphs_of(edge, recording or RecordedLowering({}))
        recording = replace(started, number=self._count)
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
                name: [self.partitioner_for(self._count + 1, name, one) for one in each]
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
        self.finished.append(replace(after, outcome=self._made(call, lambda: after)))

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
            checksum=checksum_of([edge]),
            has_gradients=torch.is_grad_enabled(),
            steps=(Step({"forward": WholeModule(spec)}),),
        )
        self._wholes[self._made(call, lambda: recording)] = recording
        self.unfinished[recording.number] = recording

    def _whole_to_program(self, call: Call, arguments: dict[str, Any]) -> None:
        if (before := self._wholes.pop(arguments["self"], None)) is None:
            return
        self._count += 1
        config = None
        if (planner := arguments["memory_planning"]) is not None:
            config = fresh_config(ExecutorchBackendConfig(memory_planning_pass=planner))
        after = replace(before, number=self._count, backend_config=config)
        self.emitting(after)
        self._made(call, lambda: after)
        self.finished.append(after)

    def _runtime_hooks(self) -> list[tuple[type, str, Any]]:
        def of_forward(call: Call, program: Any, *rest: Any) -> Any:
            return self._run(call, "forward", rest)

        def of_named(call: Call, program: Any, name: str, *rest: Any) -> Any:
            return self._run(call, name, rest)

        def of_method(call: Call, method: Any, *rest: Any) -> Any:
            return self._run(call, method.method_meta().name(), rest)

        def of_the_rest(call: Call, *arguments: Any) -> Any:
            self.has_used_the_runtime = True
            with self._guard():
                return call()

        program, loader, method = _upstream.runtime_classes()
        return [
            *((program, name, of_forward) for name in ("__call__", "forward")),
            (program, "run_method", of_named),
            *((method, name, of_method) for name in ("__call__", "call", "set_inputs")),
            (method, "execute", of_the_rest),
            (loader, "load_method", of_the_rest),
        ]

    def _run(self, call: Call, method: str, rest: tuple[Any, ...]) -> Any:
        self.has_used_the_runtime = True
        seen = self.calls[len(self.finished), method]
        if rest and len(seen) <= MOST_CALLS:
            copies = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), rest[0])
            seen.append(pytree.tree_leaves(copies))
        with self._guard():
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
        checksum=checksum_of(list(edges.values())),
        has_gradients=torch.is_grad_enabled(),
        constant_methods=_upstream.constant_methods_of(edge),
    )
