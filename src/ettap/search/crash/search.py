"""The search for the layer that a crash is proved to lie in.

An error's words and frames only choose the trials. A delegated layer is blamed if

- as a delegate of its own, without taps, it fails as the program did;
- the failure is inside that delegate, so no pass or portable kernel is at fault;
- no other delegate can have fed it a bad value; and
- taps are not the cause. Either the untapped program fails too, or the layer has no tap, or the
  error names it both with its tap and when its value stays in the delegate.

If it passes without a table of constants that it reads, that table is blamed in its place.

A portable kernel is blamed if no delegate takes its node, and it fails with nothing delegated.
"""

from collections.abc import Iterator, Sequence, Set
from functools import cached_property, partial

import torch
from executorch.exir import ExecutorchProgramManager
from torch.fx import Node

from ettap.errors import RunError, StageError
from ettap.jobs.builder import Builder
from ettap.lowering.failure import name_of
from ettap.measure.layers import culprit_of
from ettap.passes.graph.nodes import (
    all_operators,
    is_call,
    is_dequantize,
    is_dynamic_quantization,
    is_tensor,
)
from ettap.passes.graph.stretches import Stretch
from ettap.passes.graph.units import Unit
from ettap.report.types import Culprit
from ettap.search.ablate import culprit_on_a_backend, delegable_units
from ettap.search.crash import clues
from ettap.search.crash.location import FailureLocation, location_in_log
from ettap.search.crash.narrow import failing_alone
from ettap.search.crash.split_delegates import SHIELD, Arrangement, shield_of, tried_apart
from ettap.search.outcome import Outcome
from ettap.search.tables import in_place_of, table_at_fault
from ettap.search.trial import Trials, negated
from ettap.targets.session import Session

_KERNEL_FAILED = "KernelCall failed"
_MOST_WATCHED_KERNELS = 64
_SHIELDED_TYPES = (torch.float32, torch.float16)


class CrashSearch:
    """The search of one method for the layer that fails as the program did."""

    def __init__(self, builder: Builder, trials: Trials, failed: StageError) -> None:
        self._builder, self._job, self._trials, self._failed = builder, builder.job, trials, failed
        self._had_taps = builder.asked > 0
        # Of the last trial. It has a place only if it failed in the same way.
        self._place, self._said, self._had_company = FailureLocation(), "", False

    @property
    def is_outside_the_delegates(self) -> bool:
        """As far as the error and the last trial tell."""
        if self._failed.stage != "lowering":
            return _KERNEL_FAILED in self._failed.said or bool(self._place.kernel)
        return self._failed.site is not None and not self._failed.site.is_in_a_backend

    def delegated_culprit(self) -> Culprit | None:
        units = delegable_units(self._trials)
        inside = _having(units, self._first_delegate()) or units
        suspect = next(self._suspects(inside), None)

        def failing_among(groups: list[list[Unit]]) -> list[Unit]:
            shielded = self._shieldable(suspect) if suspect and groups == [[suspect]] else ()
            self._fails(list(map(_names, groups)), frozenset(shielded))
            return _having([unit for group in groups for unit in group], self._place.delegate)

        unit = failing_alone(inside, suspect, failing_among)
        if unit is None or not self._is_confirmed(unit):
            return None
        witness = "as a delegate of its own, without taps, it fails in the same way"
        culprit = culprit_on_a_backend(self._trials, unit, Outcome(self._failed.stage), witness)
        table = table_at_fault(self._trials.edge, [unit], partial(self._passes_without, unit))
        return in_place_of(culprit, table) if table else culprit

    def fails_undelegated(self) -> bool:
        """In the same way."""
        return self._fails([])

    def kernel(self) -> Culprit | None:
        """The portable kernel that failed in the last trial, if the real program has it too."""
        name = self._place.kernel
        nodes = [node for node in self._operators if node.name == name and name not in self._taken]
        if not nodes:
            return None
        # Such a node goes by the name of the layer before it, but works for the one that reads it.
        while (is_dequantize(nodes[-1]) or is_dynamic_quantization(nodes[-1])) and (
            reader := next(filter(is_call, nodes[-1].users), None)
        ):
            nodes.append(reader)
        return culprit_of(
            Stretch.of(nodes),
            "kernel",
            f"makes the portable kernel {self._place.operator} fail",
            witness="a build without taps stops at its instruction in the same way",
            effect=Outcome(self._failed.stage).effect,
        )

    def kernel_of_the_whole(self) -> Culprit | None:
        """The portable kernel that fails with all else delegated, if the error is a kernel's."""
        is_a_kernels = _KERNEL_FAILED in self._failed.said
        return self.kernel() if is_a_kernels and self._fails([self._taken]) else None

    @cached_property
    def _taken(self) -> set[str]:
        return {name for _, names in self._trials.partitions for name in names}

    @cached_property
    def _operators(self) -> list[Node]:
        return all_operators(self._trials.edge.graph_module)

    def _first_delegate(self) -> Sequence[str]:
        """The nodes of the one that has failed already, if that shows."""
        if self._failed.stage == "lowering":
            return self._failed.site.partition if self._failed.site else ()
        trials, own = self._trials, self._trials.lowering.own_build
        if (build := self._builder.last) is None and isinstance(own, ExecutorchProgramManager):
            return location_in_log(own, trials.method, self._failed.said).delegate
        if build is None or clues.is_silent(self._failed):
            return ()
        try:  # Bringing the taps home had added instructions, and so changed their numbers.
            with Session(
                build.program, trials.method, trials.target, graph=trials.exported
            ) as session:
                session.call(trials.calls)
        except RunError as error:
            failed, steps = clues.failed_instruction(error.said), build.record.manifest.instructions
            return next((s.nodes for s in steps if (s.id, s.kind) == (failed, "delegate")), ())
        return ()

    def _suspects(self, units: list[Unit]) -> Iterator[Unit]:
        handles = self._builder.last.record.manifest.handles if self._builder.last else {}
        named = clues.nodes_named(self._failed.said, [n for u in units for n in u], handles)
        for name in (*clues.nodes_in_the_backend(self._failed), *map(name_of, named)):
            yield from _having(units, [name])

    def _fails(self, groups: Sequence[Set[str]], shielded: Set[str] = frozenset()) -> bool:
        kernels = {node.name for node in self._operators} - self._taken
        watched = kernels if len(kernels) <= _MOST_WATCHED_KERNELS else frozenset()
        arrangement = Arrangement(groups, shielded, watched)
        failed, count = self._failed, len(self._trials.made) + 1
        self._job.progress(f"Searching for the layer that fails (trial {count})")
        is_silent = clues.is_silent(failed)
        outcome, place = tried_apart(self._trials, arrangement, failed.stage, is_silent=is_silent)
        is_alike = clues.is_alike(outcome, failed)
        self._place = place if is_alike else FailureLocation()
        self._said, self._had_company = outcome.message, len(groups) > 1
        return is_alike

    def _passes_without(self, unit: Unit, tables: list[Unit]) -> bool:
        arrangement = Arrangement([_names([unit]) | negated(tables)])
        outcome, _ = tried_apart(self._trials, arrangement, self._failed.stage, is_silent=False)
        return outcome.kind == "passed"

    def _hidden(self, unit: Unit) -> list[Node]:
        """Its values that other units read, and that leave the delegate only through a tap."""
        own = next(set(names) for _, names in self._trials.partitions if unit[0].name in names)
        read = (node for node in unit if not set(node.users) <= set(unit))
        return [node for node in read if all(user.name in own for user in node.users)]

    def _shieldable(self, unit: Unit) -> list[str]:
        tensors = filter(is_tensor, self._hidden(unit) if self._had_taps else ())
        return [node.name for node in tensors if node.meta["val"].dtype in _SHIELDED_TYPES]

    def _is_confirmed(self, unit: Unit) -> bool:
        """Given that its delegate has failed in the last trial.

        Among many delegates a failure that comes by chance would hit one, so that is never enough.
        """
        stage, may_be_taps = self._failed.stage, self._may_be_taps(unit)
        may_be_fed = stage == "execute" and not self._place.is_first
        if self._had_company and (may_be_fed or not may_be_taps):
            self._fails([_names([unit])])
            if not _having([unit], self._place.delegate):
                return False
        return not may_be_taps or self._trials().kind == stage

    def _may_be_taps(self, unit: Unit) -> bool:
        """A backend may be unable to put a value out. It is then its shield that it fails on."""
        if not self._had_taps:
            return False
        if self._job.taps is not None or self._builder.asked != 1:
            return True  # Only the first build's default taps are known to split no fusion.
        shields = {shield_of(node.name) for node in self._hidden(unit)}
        is_about_one = self._place.at_hand in shields or SHIELD in self._said
        return bool(shields) and (is_about_one or not shields <= set(self._place.delegate))


def _names(units: Sequence[Unit]) -> set[str]:
    return {node.name for unit in units for node in unit}


def _having(units: Sequence[Unit], names: Sequence[str]) -> list[Unit]:
    wanted = set(names)
    return [unit for unit in units if any(node.name in wanted for node in unit)]
