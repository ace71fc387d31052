"""The check of the exported graph against the module."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ettap._upstream import pytree
from ettap.eager.interpreter import Interpreter, functional
from ettap.eager.metrics import compare
from ettap.etrecord.inputs import Call
from ettap.measure.evidence import Comparison
from ettap.measure.outputs import ExpectedOutputs, Results, worst_sqnr
from ettap.model.exported import ExportedModel
from ettap.noise.constants import LOSSY_DB, SURELY_RIGHT_DB
from ettap.passes.graph.nodes import class_of, module_of, op_name, source_of
from ettap.report.types import Culprit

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


def measure_export(subject: ExportedModel, exported: Results) -> tuple[Comparison, Results]:
    """Also returns the module's own outputs. The suspect is where the graph first departs."""
    eager = subject.run_module()
    assert eager is not None
    if any(len(ours) != len(theirs) for ours, theirs in zip(eager, exported, strict=True)):
        return _of_other_outputs(eager, exported), exported
    if (sqnr := worst_sqnr(reference=eager, actual=exported)) >= SURELY_RIGHT_DB:
        return Comparison("export", sqnr), eager
    graph = Interpreter(functional(subject.exported))
    expected = ExpectedOutputs(graph, subject.calls, values=exported)
    if not (found := expected.compare("export", eager)).problems:
        return found, eager

    runs = list(graph.run(subject.calls, keep=set(graph.operators)))
    author, call = "", 0
    for sighting in _sightings(subject):
        best = _best_match(sighting.tensor, runs[sighting.call].values())
        if best is not None and best < expected.format.harmless_db:
            author, call, sqnr = sighting.author, sighting.call, best
            break
    culprit = Culprit("export", author, (author,), (), None, sqnr, _PROBLEM, call=call)
    if inside := [node for node in graph.operators if module_of(node) == author]:
        place = {"source": source_of(inside[0]), "module_class": class_of(inside[0])}
        culprit = replace(culprit, ops=tuple(map(op_name, inside)), **place)  # type: ignore[arg-type]
    return replace(found, suspects=(culprit,)), eager


def measure_recorded_export(model: ExportedModel, calls: list[Call], eager: Results) -> Comparison:
    """Against the outputs that the module gave for `calls`, when it was recorded."""
    graph = Interpreter(functional(model.exported))
    exported = graph.results(calls)
    if any(len(ours) != len(theirs) for ours, theirs in zip(eager, exported, strict=True)):
        return _of_other_outputs(eager, exported)
    if (sqnr := worst_sqnr(reference=eager, actual=exported)) >= SURELY_RIGHT_DB:
        return Comparison("export", sqnr)
    found = ExpectedOutputs(graph, calls, values=exported).compare("export", eager)
    culprit = Culprit("export", "", ("",), (), None, sqnr, _PROBLEM)
    return replace(found, suspects=(culprit,)) if found.problems else found


def _of_other_outputs(eager: Results, exported: Results) -> Comparison:
    """The module returns more or fewer values than its export.

    That may be only because export flattens a class that the pytree here does not. Then each
    exported output has to be among the tensors that those objects hold.
    """
    if all(isinstance(out, Tensor | int | float | str | None) for call in eager for out in call):
        ours, theirs = next(
            (len(a), len(b)) for a, b in zip(eager, exported, strict=True) if len(a) != len(b)
        )
        problem = f"of the exported graph number {theirs}, and those of the module {ours}"
        culprit = Culprit("export", "", ("",), (), None, math.nan, _PROBLEM)
        return Comparison("export", math.nan, (problem,), suspects=(culprit,))
    matches = (
        _best_match(output, held)
        for ours, theirs in zip(eager, exported, strict=True)
        for held in [_tensors_in(ours, set())]
        for output in theirs
        if isinstance(output, Tensor)
    )
    sqnr = min((-math.inf if found is None else found for found in matches), default=math.inf)
    return Comparison("export", sqnr, is_close=sqnr >= LOSSY_DB)


def _tensors_in(value: Any, seen: set[int]) -> list[Tensor]:
    found = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif id(leaf) not in seen and hasattr(leaf, "__dict__"):
            seen.add(id(leaf))
            found += _tensors_in(vars(leaf), seen)
    return found


def _sightings(subject: ExportedModel) -> list[_Sighting]:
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


def _best_match(tensor: Tensor, values: Iterable[Any]) -> float | None:
    """The SQNR of the closest of the values. None if none is of this kind."""
    alike = (
        value
        for value in values
        if isinstance(value, Tensor) and (value.shape, value.dtype) == (tensor.shape, tensor.dtype)
    )
    return max((compare(reference=tensor, actual=value).sqnr for value in alike), default=None)
