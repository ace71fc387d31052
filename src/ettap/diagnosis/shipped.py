"""The user's own .pte, and what a device gave for it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from executorch.exir.schema import ExecutionPlan
from torch import Tensor

from ettap._files import StrPath
from ettap._upstream import pytree
from ettap.diagnosis.debugger import MethodDebugger
from ettap.errors import EttapError, NoRuntimeError, NotSimulatedError
from ettap.etrecord.inputs import Call, fits, flat_calls, slots_of_plan
from ettap.etrecord.inventory import inventory_of
from ettap.measure.evidence import Comparison, Evidence
from ettap.measure.outputs import Results, all_problems, worst_sqnr
from ettap.measure.run import MeasuredRun
from ettap.report.changes import in_words, of_two_programs
from ettap.targets.raw import from_bytes
from ettap.targets.session import Session
from ettap.targets.target import Target


def with_shipped(evidence: Evidence, debugger: MethodDebugger, measured: MeasuredRun) -> Evidence:
    """Without a .pte, the measured run stands for the host."""
    job, expected = debugger.job, measured.expected
    pte, given = job.options.get("shipped"), job.options.get("device_outputs")
    if pte is None and given is None:
        return evidence
    job.progress("Running the shipped file")
    host = [] if job.target.runner else [measured.outputs]
    device = [] if given is None else _as_runs(given, expected.values)
    if pte is not None:
        try:
            host = _run(
                pte,
                Target.of(None, job.target.timeout, False) if job.target.runner else job.target,
                debugger,
                measured,
            )
        except (NoRuntimeError, NotSimulatedError):
            host = []
        if job.target.runner:
            device += _run(pte, job.target, debugger, measured)

    def compared(run: Results, on_device: bool) -> Comparison:
        found = all_problems(expected, job.criteria, run)
        is_proved = (
            worst_sqnr(reference=measured.outputs, actual=run) >= expected.format.harmless_db
        )
        return replace(found, is_close=found.is_close or is_proved, on_device=on_device)

    def worst(runs: list[Results]) -> Results:
        return min(runs, key=lambda run: worst_sqnr(reference=expected.values, actual=run))

    found = [*(compared(run, False) for run in host), *(compared(run, True) for run in device)]
    return replace(
        evidence.with_(*found),
        shipped_changes=_changes(debugger, pte) if pte is not None else "",
        planned={**evidence.planned, "shipped": max(1, len(found))},
        shipped_gap=worst_sqnr(reference=worst(host), actual=worst(device))
        if host and device
        else None,
    )


def _changes(debugger: MethodDebugger, pte: StrPath | bytes) -> str:
    """From the program that was lowered here to the shipped one, in words."""
    if not debugger.job.options.get("check_fidelity", True):
        return ""
    return in_words(of_two_programs(*map(inventory_of, (debugger.builder.untapped, pte))))


def _run(
    pte: StrPath | bytes, target: Target, debugger: MethodDebugger, measured: MeasuredRun
) -> list[Results]:
    with Session(pte, debugger.method, target, graph=measured.graph.program) as session:
        calls = list(map(session.interface.encoded, debugger.calls))
        own = session.interface.as_returned(measured.outputs[0])
        _check_is_the_models(session.plan, calls[0], own)
        calls = flat_calls(list(map(tuple, calls)), slots_of_plan(session.plan))
        return [measured.graph.own(session.call(calls)) for _ in range(debugger.job.repeat)]


def _check_is_the_models(plan: ExecutionPlan, inputs: Call, outputs: Sequence[Any]) -> None:
    """Updated inputs come before a method's own outputs."""
    given = slots_of_plan(plan), slots_of_plan(plan, of_outputs=True)[-len(outputs) :]
    for verb, slots, values in zip(("takes", "gives"), given, (inputs, outputs), strict=True):
        if len(slots) != len(values) or not all(map(fits, values, slots)):
            own = [f"{x.dtype} {list(x.shape)}" for x in values if isinstance(x, Tensor)]
            raise EttapError(
                f"The shipped .pte is not this model's: it {verb} "
                f"{', '.join(slot.describe() for slot in slots if slot.dtype) or 'no tensor'}, and "
                f"the model {verb} {', '.join(own) or 'none'}. Give the .pte that was lowered from "
                "this model, with these shapes."
            )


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
