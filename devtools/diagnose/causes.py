"""Causes that are no layer's fault, and that only running the program again can show."""

from ettap.devtools.diagnose.bench import TappedBuild
from ettap.devtools.diagnose.metrics import same_bits
from ettap.devtools.diagnose.outputs import same_results
from ettap.devtools.diagnose.subject import Subject
from ettap.devtools.record.inputs import Slot, misplaced, slots_of_graph
from ettap.devtools.report.findings import Cause
from ettap.devtools.run.results import Outputs
from ettap.errors import RunError
from ettap.passes.nodes import module_of


def nondeterminism(build: TappedBuild, first: list[Outputs], second: list[Outputs]) -> Cause | None:
    for one, other in zip(first, second, strict=True):
        name = next((n for n in one.taps if not same_bits([one.taps[n]], [other.taps[n]])), None)
        if name is not None:
            node = next(node for node in build.snapshot.graph.nodes if node.name == name)
            return Cause(
                "nondeterminism",
                f"The results differ from run to run, first in {module_of(node) or name}. Look "
                "for a read of uninitialized memory, or a race between threads.",
                breaks_outputs=False,
            )
    return None


def input_layout(
    subject: Subject, build: TappedBuild, outputs: list[Outputs]
) -> tuple[list[Cause], list[str]]:
    """The diagnosis converts inputs to the program's layout. Does it matter if a user does not?

    Returns causes if it does, and otherwise notes.
    """
    slots = misplaced(subject.given, slots_of_graph(subject.exported))
    if not slots:
        return [], []

    def messages(effect: str) -> list[str]:
        return [
            f"Input {slot.name!r} is not in the memory layout that the program was exported with. "
            f"{effect} Call .contiguous({_format(slot)}) on it. The layers were judged on a "
            "converted copy."
            for slot in slots
        ]

    try:
        if same_results(build.run(subject.given)[0], outputs):
            return [], messages("This runtime's Python API copes; an application's may not.")
        effect, breaks = "The runtime misreads it.", True
    except RunError:
        effect, breaks = "The runtime refuses it.", False
    return [Cause("input_layout", message, breaks) for message in messages(effect)], []


def _format(slot: Slot) -> str:
    is_contiguous = list(slot.dim_order) == sorted(slot.dim_order)
    return "" if is_contiguous else "memory_format=torch.channels_last"
