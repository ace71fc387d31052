"""Does the exported graph already differ from the module?"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ettap._upstream import pytree
from ettap.devtools.build.model import Subject
from ettap.devtools.eager.interpreter import Interpreter, Values, functional
from ettap.devtools.eager.metrics import compare
from ettap.devtools.measure.evidence import Comparison
from ettap.devtools.measure.outputs import Expected, Results, worst_sqnr
from ettap.devtools.noise.constants import SURELY_RIGHT_DB
from ettap.devtools.report.types import Culprit
from ettap.passes.graph.nodes import class_of, module_of, op_name, source_of

_PROBLEM = (
    "is exported wrongly: the graph differs from the module, so it probably depends on Python "
    "state, on a value that was baked in, or on whether it is being exported"
)


@dataclass(frozen=True)
class _Sighting:
    """A tensor that entered or left a submodule, and the module whose own code last ran."""

    call: int
    author: str
    tensor: Tensor


def measure_export(subject: Subject, exported: Results) -> tuple[Comparison, Results]:
    """Also returns the module's own outputs. The suspect is where the graph first departs."""
    eager = subject.run_module()
    # Export flattens classes that the pytree here does not.
    if eager is None or len(eager[0]) != len(exported[0]):
        return Comparison("export", math.nan), exported
    if (sqnr := worst_sqnr(reference=eager, actual=exported)) >= SURELY_RIGHT_DB:
        return Comparison("export", sqnr), eager
    graph = Interpreter(functional(subject.exported))
    expected = Expected(graph, subject.calls, values=exported)
    if not (found := expected.compare("export", eager)).problems:
        return found, eager

    runs = list(graph.run(subject.calls, keep=set(graph.operators)))
    author, call = "", 0
    for sighting in _sightings(subject):
        best = _best_match(sighting.tensor, runs[sighting.call])
        if best is not None and best < expected.format.harmless_db:
            author, call, sqnr = sighting.author, sighting.call, best
            break
    culprit = Culprit("export", author, (author,), (), None, sqnr, _PROBLEM, call=call)
    if inside := [node for node in graph.operators if module_of(node) == author]:
        place = {"source": source_of(inside[0]), "module_class": class_of(inside[0])}
        culprit = replace(culprit, ops=tuple(map(op_name, inside)), **place)  # type: ignore[arg-type]
    return replace(found, suspects=(culprit,)), eager


def _sightings(subject: Subject) -> list[_Sighting]:
    seen: list[_Sighting] = []
    running: list[str] = []
    calls = [-1]

    def note(author: str, values: Any) -> None:
        tensors = (value for value in pytree.tree_leaves(values) if isinstance(value, Tensor))
        seen.extend(_Sighting(calls[0], author, tensor.detach().clone()) for tensor in tensors)

    def enter(name: str, module: nn.Module, args: Any) -> None:
        if running:
            note(running[-1], args)
        else:
            calls[0] += 1
        running.append(name)

    def leave(name: str, module: nn.Module, args: Any, output: Any) -> None:
        note(running.pop(), output)

    def watch(model: nn.Module) -> None:
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(enter, name))
            module.register_forward_hook(partial(leave, name))

    subject.run_module(watch)
    return seen


def _best_match(tensor: Tensor, values: Values) -> float | None:
    """The SQNR of the graph's closest value. None if the graph has no value of this kind."""
    alike = (
        value
        for value in values.values()
        if isinstance(value, Tensor) and (value.shape, value.dtype) == (tensor.shape, tensor.dtype)
    )
    return max((compare(reference=tensor, actual=value).sqnr for value in alike), default=None)
