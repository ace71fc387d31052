"""The user's own .pte: does the host show its fault, or only the device?"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ettap._files import StrPath
from ettap._upstream import pytree
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.outputs import Criteria, Results, worst_sqnr
from ettap.devtools.record.inputs import flat_calls, slots_of_plan
from ettap.devtools.report.findings import Runs, Shipped
from ettap.devtools.run.raw import from_bytes
from ettap.devtools.run.session import Session, Target
from ettap.errors import EttapError, NoRuntimeError

# Two wrong results are the same fault if they are ten times nearer to each other than to PyTorch.
_SAME_DB = 20.0


def check_shipped(
    pte: StrPath | bytes | None,
    device_outputs: Any,
    *,
    examination: Examination,
    criteria: Criteria,
    method: str,
    device: Target,
    repeat: int,
) -> Shipped:
    """Without a .pte, the examined run stands for the host."""
    host: list[Results] = [] if device.runner else [examination.results]
    seen: list[Results] = []
    if device_outputs is not None:
        seen += _as_runs(device_outputs, examination.judge.expected)
    if pte is not None:
        try:
            host = _run(pte, method, Target(timeout=device.timeout), examination, repeat)
        except NoRuntimeError:
            host = []
        if device.runner:
            seen += _run(pte, method, device, examination, repeat)

    expected = examination.judge.expected
    structure = examination.replay.program.call_spec.out_spec

    def is_wrong(results: Results) -> bool:
        score = criteria.score(structure, reference=expected, actual=results)
        failures = criteria.problems(score, reference=expected, actual=results)
        return bool(examination.judge.problem(results, even_if_quantized=True) or list(failures))

    def sqnr(results: Results) -> float:
        return worst_sqnr(reference=expected, actual=results)

    wrong_here, wrong_there = ([run for run in runs if is_wrong(run)] for runs in (host, seen))
    if wrong_here and wrong_there:
        gap = worst_sqnr(reference=min(wrong_here, key=sqnr), actual=min(wrong_there, key=sqnr))
        is_same = gap > min(map(sqnr, wrong_there)) + _SAME_DB
        where: Any = "both" if is_same else "both, differently"
    else:
        where = "host" if wrong_here else "device" if wrong_there else "neither"
    return Shipped(
        wrong_on=where,
        host=Runs(len(host), len(wrong_here), min(map(sqnr, host))) if host else None,
        device=Runs(len(seen), len(wrong_there), min(map(sqnr, seen))) if seen else None,
    )


def _run(
    pte: StrPath | bytes, method: str, target: Target, examination: Examination, repeat: int
) -> list[Results]:
    with Session(pte, method, target, graph=examination.replay.program) as session:
        calls = flat_calls(list(map(tuple, examination.calls)), slots_of_plan(session.plan))
        if len(session.plan.outputs) < len(examination.replay.outputs):
            raise EttapError(
                "The shipped .pte has fewer outputs than the model. Give this model's."
            )
        return [examination.replay.own(session.call(calls)) for _ in range(repeat)]


def _as_runs(given: Any, expected: Results) -> list[Results]:
    """Any nesting will do: the tensors go to the outputs of each call, run after run."""
    values = [value for value in pytree.tree_leaves(given) if isinstance(value, Tensor | bytes)]
    count = sum(isinstance(output, Tensor) for call in expected for output in call)
    if not values or len(values) % count:
        raise EttapError(
            f"The device's outputs are {len(values)} tensor(s), and one run gives {count}. Give "
            "every output of every call, for one run or several."
        )
    remaining = iter(values)
    return [
        [
            [_like(next(remaining), out) if isinstance(out, Tensor) else out for out in call]
            for call in expected
        ]
        for _ in range(len(values) // count)
    ]


def _like(value: Tensor | bytes, expected: Tensor) -> Tensor:
    shape: Sequence[int] = expected.shape
    if isinstance(value, bytes):
        return from_bytes(value, expected.dtype, shape, expected.dim_order(), "A device's output")
    if value.numel() != expected.numel() or value.squeeze().shape not in (
        expected.squeeze().shape,
        (value.numel(),),
    ):
        raise EttapError(
            f"A device's output has shape {list(value.shape)}, and the model's {list(shape)}. "
            "Give the outputs in the model's order."
        )
    return value.reshape(shape).to(expected.dtype)
