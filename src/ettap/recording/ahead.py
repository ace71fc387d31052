"""The tapped build of a command's lowering, made in a worker while the command makes its own."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner

from ettap.lowering.background import Aside, is_worth_it
from ettap.lowering.cache import Made
from ettap.lowering.content_hash import UnhashableError
from ettap.lowering.lowering import Lowering
from ettap.lowering.recorded import RecordedLowering
from ettap.lowering.reuse import identity_of, noticed
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.thinning import DEFAULT_BUDGET
from ettap.recording.replay import Replay, continued, replayable, replayed
from ettap.recording.watcher import Guard, Watcher


class Ahead(Watcher):
    """For one method of one lowering. The worker is told the later steps once they are known."""

    def __init__(
        self,
        guard: Guard,
        stack: contextlib.ExitStack,
        tap_budget: float | None,
        number: int | None = None,
        method: str | None = None,
    ) -> None:
        """The worker ends with `stack`."""
        super().__init__(guard)
        self._stack, self._budget = stack, int(tap_budget or DEFAULT_BUDGET)
        self._number, self._method = number or 1, method
        self._aside: Aside | None = None
        self._begun: RecordedLowering | None = None
        self._whole: RecordedLowering | None = None

    def partitioning(self, recording: RecordedLowering) -> None:
        if self._begun or recording.number != self._number:
            return
        self._begun, self._method = recording, self._method or recording.methods[0]
        if self._method not in recording.edges or not recording.partitioners(self._method):
            return
        own = replace(replayable(recording), passes=())  # They have done their work.
        edges = {self._method: own.edges[self._method]}
        lowering = Replay.of(own, self._method, edges[self._method])
        if is_worth_it(edges) and (modules := lowering.modules):
            with contextlib.suppress(UnhashableError, OSError):
                shared = identity_of(edges, modules).shared
                aside = Aside(partial(_tapped, self._budget), lowering, shared)
                self._aside = self._stack.enter_context(aside)

    def emitting(self, recording: RecordedLowering) -> None:
        if not (self._aside and self._begun) or self._whole or recording.number != self._number:
            return
        done = list(map(id, self._begun.steps))
        if list(map(id, recording.steps[: len(done)])) == done:
            self._whole = recording
            rest = replace(recording, steps=recording.steps[len(done) :], passes=())
            self._aside.give(replace(rest, exports={}, edges={}))

    def tapped_ahead(
        self, recording: RecordedLowering, method: str, tap_budget: int
    ) -> Aside | None:
        if not (self._aside and self._whole) or (method, tap_budget) != (
            self._method,
            self._budget,
        ):
            return None
        parts = ("edges", "steps", "backend_config")
        is_same = all(getattr(recording, name) is getattr(self._whole, name) for name in parts)
        return self._aside if is_same else None


def _tapped(budget: int, lowering: Lowering, receive: Callable[[], Any]) -> Made:
    assert isinstance(lowering, Replay)
    method, begun = lowering.method, lowering.recording

    def wrappers(recording: RecordedLowering) -> dict[str, list[Partitioner]]:
        inners = recording.partitioners(method)
        return {method: [TappingPartitioner(each, tap_budget=budget) for each in inners]}

    def lower() -> ExecutorchProgramManager:
        edge = replayed(begun, begun.edges, wrappers(begun))
        rest: RecordedLowering = receive()
        edge = continued(edge, rest, wrappers(rest))
        return replace(lowering, backend_config=rest.backend_config).emitted(edge)

    return noticed(lower)
