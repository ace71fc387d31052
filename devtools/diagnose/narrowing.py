"""A wrong stretch of several layers is tapped more closely, in a build of its own."""

from ettap.devtools.diagnose.bench import Bench, TappedBuild
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.layers import Stretch
from ettap.errors import EttapError
from ettap.passes.nodes import module_of
from ettap.passes.selectors import everything, nodes
from ettap.passes.stretches import is_epilogue, is_move


def is_unclear(stretch: Stretch, *, count_moves: bool = True) -> bool:
    """Whether it holds more than one layer and the batch norm or activation that follows it."""
    main = stretch.layers.index(stretch.main) if stretch.main in stretch.layers else 0
    return any(
        module_of(node) != module_of(stretch.main) and not (index > main and is_epilogue(node))
        for index, node in enumerate(stretch.layers)
        if count_moves or not is_move(node)
    )


def narrowed(
    bench: Bench, build: TappedBuild, examination: Examination, *, sparse: bool
) -> Examination:
    """A closer examination in which the same faults show, or else the one that was given.

    First, if the user's taps were `sparse`, every fused group's end is tapped. Then groups that
    still hold several layers are split by force.
    """
    for force in (False, True) if sparse else (True,):
        wrong = [item.stretch for item in examination.at_fault()]
        unclear = [
            s
            for s in wrong
            if is_unclear(s, count_moves=not force)
            and examination.instruction_of[s.end].kind == "delegate"
        ]
        if not unclear:
            break
        # A forced tap before an epilogue tells nothing new, and one on a transpose is not safe.
        inside = nodes(
            *(
                node.name
                for stretch in unclear
                for node, following in zip(stretch.layers, [*stretch.layers[1:], None], strict=True)
                if not force or not (is_move(node) or (following and is_epilogue(following)))
            )
        )
        kept = everything() & nodes(*build.snapshot.asked or {unclear[0].end.name})
        bench.progress("Narrowing down the faulty stretch")
        try:
            closer_build = bench.tapped(kept | (everything() & inside if force else inside))
            closer = bench.examine(closer_build)
        except EttapError:  # Forced taps may break a lowering; the wider answer stands.
            break
        ends = {item.stretch.end.name for item in closer.at_fault()}
        if not all(ends & {node.name for node in stretch.nodes} for stretch in wrong):
            break
        build, examination = closer_build, closer
    return examination
