"""Did a decomposition or a graph pass change the result before partitioning?"""

import math

from torch.export import ExportedProgram
from torch.fx import Node

from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.layers import Stretch
from ettap.devtools.diagnose.matching import match
from ettap.devtools.diagnose.measure import Gauge, Measurement
from ettap.devtools.diagnose.outputs import SURELY_RIGHT_DB, OutputJudge, Results, worst_sqnr
from ettap.devtools.diagnose.replay import Replay, functional
from ettap.devtools.diagnose.rounding import LAYER_UNITS, Rounding
from ettap.devtools.diagnose.trace import drifts, trace
from ettap.devtools.report.findings import Culprit, Unmatched
from ettap.passes.nodes import is_getitem, is_quantization, is_quantize, module_of, op_name
from ettap.passes.stretches import stretch_of, weight_of

_PROBLEM = "is changed by a graph pass or decomposition, before any backend sees it"


class PassCheck:
    """Holds the edge graph against the exported one, both run in PyTorch.

    Attributes:
        problem: Why the edge graph's outputs are not the exported graph's, or None.
    """

    def __init__(
        self, exported: ExportedProgram, expected: Results, examination: Examination
    ) -> None:
        self.culprits: list[Culprit] = []
        self.unmatched: list[Unmatched] = []
        self.problem: str | None = None
        calls, edge = examination.calls, Replay(examination.replay.program)
        has_state = bool(examination.manifest.uninitialized)
        actual = edge.results(calls) if has_state else examination.judge.expected
        if len(actual[0]) != len(expected[0]):
            self.problem = "are not as many as the exported graph's, after the graph passes"
            return
        if (
            examination.is_random
            or worst_sqnr(reference=expected, actual=actual) >= SURELY_RIGHT_DB
        ):
            return

        replay = Replay(functional(exported))
        rounding = Rounding({}, replay.constants, LAYER_UNITS)
        judge = OutputJudge(replay, rounding, calls, expected)
        self.problem = judge.problem(actual)
        if self.problem is None and not judge.is_quantized:
            return
        self._edge, self._pairs = edge, match(replay.operators, edge.operators)
        # A quantized layer's value is that of the quantize node behind it.
        for ours, theirs in list(self._pairs.items()):
            grids = [list(filter(is_quantize, node.users)) for node in (ours, theirs)]
            if all(len(grid) == 1 and grid[0].args[1:] == grids[0][0].args[1:] for grid in grids):
                self._pairs[grids[0][0]] = grids[1][0]
        observed = [
            {
                theirs: values[ours]
                for ours, theirs in self._pairs.items()
                if values[ours].dtype == theirs.meta["val"].dtype
            }
            for values in edge.run(calls, keep=self._pairs)
        ]
        found: list[Measurement] = []
        if observed[0]:
            traces = trace(replay, calls, observed)
            gauge = Gauge(
                replay, rounding, replay.constants, traces, drifts(replay, calls, traces)[0]
            )
            found, _ = gauge.measure()
        statuses = ("wrong", "suspect") if self.problem else ("wrong",)
        self.culprits = [self._culprit(item) for item in found if item.status in statuses]
        if self.problem and not self.culprits:
            self.culprits = self._behind_the_last_match()
        if self.problem or self.culprits:
            self.unmatched = [
                Unmatched(node.name, module_of(node), "the edge graph has no node with this value")
                for node in replay.operators
                if weight_of(node) > 1
                and node not in observed[0]
                and not any(u in observed[0] for u in node.users if is_getitem(u))
            ]

    def _culprit(self, item: Measurement) -> Culprit:
        """An operator that a pass put in belongs to the layer that it follows."""
        ours = next(node for node, theirs in self._pairs.items() if theirs is item.stretch.end)
        added = [
            node
            for node in stretch_of(ours, self._pairs)[:-1]
            if weight_of(node) > 1
            and not is_quantization(node)
            and node not in self._edge.constants
        ]
        culprit = item.culprit("pass", _PROBLEM)
        if len(item.stretch.layers) == 1 and added and module_of(added[0]) != culprit.module:
            return self._added(added[0], item.local.sqnr)
        return culprit

    def _behind_the_last_match(self) -> list[Culprit]:
        tails = (
            stretch_of(node, self._pairs)
            for node in self._edge.outputs
            if node in self._edge.operators and node not in self._pairs
        )
        return [
            self._added(node, math.nan) for tail in tails for node in tail if weight_of(node) > 1
        ][:1]

    def _added(self, node: Node, sqnr: float) -> Culprit:
        problem = f"is followed by {op_name(node)}, which a graph pass put in, and which changes it"
        return Stretch.of([node], frozenset()).culprit("pass", problem, sqnr)
