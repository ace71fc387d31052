"""The check of the memory plan. If that is at fault, no layer computes wrongly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from executorch.exir import ExecutorchProgramManager
from torch.fx import GraphModule, Node

from ettap._upstream import pytree
from ettap.diagnosis.debugger import MeasuredBuild, MethodDebugger
from ettap.etrecord.plans import plan_of
from ettap.measure.evidence import Comparison
from ettap.measure.layers import culprit_of
from ettap.measure.outputs import Results, worst_sqnr
from ettap.passes.graph.nodes import branches_of, is_control_flow, module_of, op_name, producer
from ettap.passes.graph.stretches import Stretch
from ettap.search.bisection import smallest_failing

_ADVICE = (
    "Plan memory without reuse, or write the layer otherwise, and run `ettap diagnose MODEL` "
    "again. If the planner is ExecuTorch's own, report this to its maintainers."
)


def overlap(debugger: MethodDebugger, probe: MeasuredBuild) -> Comparison | None:
    """The two values that share memory while both are needed, if the outputs depend on that.

    A build without reuse gives each value a place of its own. Values are then moved to those places
    in the real program, which takes runs and no builds, until the fewest are left that spoil it.
    """
    debugger.job.progress("Planning memory without reuse")
    real, free = debugger.builder.untapped, debugger.builder.without_reuse
    expected = probe.measured.expected
    right = expected.graph.own(debugger.untapped_runs(free, probe.build, 1)[0])
    plans = [plan_of(program.executorch_program, debugger.method) for program in (real, free)]
    values_at = defaultdict[int, list[int]](list)
    for index, value in enumerate(plans[1].values):
        if place := getattr(value.val, "allocation_info", None):
            values_at[place.memory_offset].append(index)

    def outputs(left: Sequence[int]) -> Results:
        moved = {i: at for at in values_at.keys() - set(left) for i in values_at[at]}
        with debugger.session(real, probe.build) as session:
            session.move_values(moved, plans[1].non_const_buffer_sizes[1])
            return expected.graph.own(session.call(debugger.calls))

    def sqnr(left: Sequence[int]) -> float:
        return worst_sqnr(reference=right, actual=outputs(left))

    harmless, writers = expected.format.harmless_db, _writers(free, debugger.method)
    places = [at for at in writers if at in values_at]
    if len(plans[0].values) != len(plans[1].values) or not sqnr(places) < harmless <= sqnr([]):
        return None
    least = smallest_failing(places, lambda sets: [sqnr(left) < harmless for left in sets])
    if len(least) < 2:
        return None
    (first, _), (last, owner) = (writers[at] for at in least[-2:])
    problem = (
        f"overwrites a value that is still needed: the memory plan puts {_name(last, owner)} where "
        f"{_name(first, writers[least[-2]][1])} is. Planned without reuse, that does not happen"
    )
    culprit = culprit_of(Stretch.of([owner]), "pass", problem, sqnr(least), advice=_ADVICE)
    wrong = ("depend on how memory is planned",)
    return Comparison("memory", culprit.local_sqnr, wrong, suspects=(culprit,))


def _writers(program: ExecutorchProgramManager, method: str) -> dict[int, tuple[Node, Node]]:
    """In the order of the run: the node that writes each place, and its operator in the method."""

    def walk(module: GraphModule, owner: Node | None) -> Iterator[tuple[Node, Node]]:
        for node in module.graph.nodes:
            for branch in branches_of(node) if is_control_flow(node) else ():
                yield from walk(branch, owner or node)  # type: ignore[arg-type]
            # A delegate's results know their layers; its call does not.
            if op_name(node) not in ("alloc", "executorch_call_delegate"):
                yield node, owner or node

    found: dict[int, tuple[Node, Node]] = {}
    for node, owner in walk(program.exported_program(method).graph_module, None):
        for spec in pytree.tree_leaves(node.meta.get("spec")):
            if getattr(spec, "mem_offset", None) is not None:
                found.setdefault(spec.mem_offset, (node, owner))
    return found


def _name(node: Node, owner: Node) -> str:
    if node.op == "placeholder" and node is owner:
        return f"the input or buffer {node.name}"
    what = op_name(producer(node)).replace("executorch_call_delegate", "a delegate")
    inside = f" inside {owner.name}" if owner is not node else ""
    return f"the result of {what}{inside} in {module_of(owner) or 'forward'}"
