"""Does the exported graph already differ from the module?"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ettap._upstream import pytree
from ettap.devtools.diagnose.metrics import compare
from ettap.devtools.diagnose.outputs import SURELY_RIGHT_DB, OutputJudge, Results, worst_sqnr
from ettap.devtools.diagnose.replay import Replay, Values, functional
from ettap.devtools.diagnose.rounding import LAYER_UNITS, Rounding
from ettap.devtools.diagnose.subject import Subject
from ettap.devtools.report.findings import Culprit
from ettap.passes.nodes import module_of, op_name, source_of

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


def check_export(subject: Subject, exported_results: Results) -> tuple[Results, Culprit | None]:
    """The module's own outputs, and where the graph first departs from it, if it does."""
    expected = subject.run_module()
    if expected is None:
        return exported_results, None
    if len(expected[0]) != len(exported_results[0]):
        return exported_results, None  # Export flattens classes that the pytree here does not.
    sqnr = worst_sqnr(reference=expected, actual=exported_results)
    if sqnr >= SURELY_RIGHT_DB:
        return expected, None
    replay = Replay(functional(subject.exported))
    rounding = Rounding({}, replay.constants, LAYER_UNITS)
    judge = OutputJudge(replay, rounding, subject.calls, exported_results)
    if judge.problem(expected, even_if_quantized=True) is None:
        return expected, None

    runs = list(replay.run(subject.calls, keep=set(replay.operators)))
    author, call = "", 0
    for sighting in _sightings(subject):
        best = _best_match(sighting.tensor, runs[sighting.call])
        if best is not None and best < judge.half_the_digits:
            author, call, sqnr = sighting.author, sighting.call, best
            break
    inside = [n for n in replay.operators if module_of(n) == author]
    return expected, Culprit(
        kind="export",
        module=author,
        modules=(author,),
        ops=tuple(map(op_name, inside)),
        source=source_of(inside[0]) if inside else None,
        local_sqnr=sqnr,
        problem=_PROBLEM,
        call=call,
    )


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
