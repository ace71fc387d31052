"""What a method's calls cannot show, each as a doubt with its way out."""

import itertools
from collections.abc import Iterator, Sequence

from ettap._upstream import pytree
from ettap.calls.placeholders import placeholders_in
from ettap.calls.roles import roles_of
from ettap.calls.sizes import Sizes
from ettap.calls.state import only_at_their_start
from ettap.eager.interpreter import Interpreter
from ettap.etrecord.inputs import Call
from ettap.jobs.job import Method
from ettap.model.schemes import Pt2eScheme
from ettap.passes.graph.nodes import is_quantize
from ettap.passes.graph.qparams import is_static

_BATCHES_SEEN = 4


def blind_spots(edge: Interpreter, calls: Sequence[Call]) -> Iterator[str]:
    """`edge` is the method's edge graph."""
    yield from of_the_values(edge, calls)
    yield from of_the_state(edge, calls)
    yield from of_the_sizes(Sizes(edge.program), calls)


def of_the_values(graph: Interpreter, calls: Sequence[Call]) -> Iterator[str]:
    if named := _placeholders(graph, calls):
        yield (
            f"The inputs are placeholders ({named}), and many faults show only on real data. "
            "Give real inputs."
        )


def of_the_state(edge: Interpreter, calls: Sequence[Call]) -> Iterator[str]:
    if names := only_at_their_start(edge, calls):
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        yield (
            f"The buffer {names[0]!r}{more} was only read at its initial value, which can hide a "
            "fault. Give several calls in order, of which an early one changes it."
        )


def of_the_sizes(sizes: Sizes, calls: Sequence[Call]) -> Iterator[str]:
    if symbols := sizes.at_one_value(calls):
        yield (
            f"A dynamic size was run at one value only, with {sizes.described(calls[0], symbols)}. "
            "Give calls at its smallest and its largest size too."
        )


def of_the_calibration(method: Method, edge: Interpreter) -> Iterator[str]:
    """If it was on placeholders, which then lose little to the ranges that are too narrow."""
    quantizers = (n for n in edge.operators if is_quantize(n) and n not in edge.constants)
    if not isinstance(method.scheme, Pt2eScheme) or not any(map(is_static, quantizers)):
        return
    batches = itertools.islice(method.scheme.calibration(), _BATCHES_SEEN)
    calls = [call for call in map(pytree.tree_leaves, batches) if len(call) == len(edge.inputs)]
    if calls and (named := _placeholders(Interpreter(method.given.exported), calls)):
        yield (
            f"The model was calibrated on placeholders ({named}), so its ranges may not fit real "
            f"data. Calibrate it on real inputs{', and give such inputs' * (not method.prompt)}."
        )


def _placeholders(graph: Interpreter, calls: Sequence[Call]) -> str:
    found = placeholders_in(calls, roles_of(graph.program, calls[0]))
    return " and ".join([str(each) for each in found if each.proves_nothing][:2])
