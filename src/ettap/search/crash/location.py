"""Where a lowering or a run stops. It is written down beforehand, since a crash leaves no word."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from executorch.exir import ExecutorchProgramManager, schema

from ettap._files import scratch
from ettap.etrecord.inputs import Call
from ettap.etrecord.plans import plan_of
from ettap.etrecord.pte import write_pte, written_data
from ettap.lowering.failure import name_of, partition_in
from ettap.passes.graph.nodes import is_call, is_delegate_call, op_name
from ettap.passes.snapshot import computing_nodes, lowered_module
from ettap.search.crash import clues
from ettap.targets.editing import edited
from ettap.targets.session import Session
from ettap.targets.target import Target


@dataclass(frozen=True)
class FailureLocation:
    """The delegate or kernel where a failure occurred. It is empty if that is not known."""

    delegate: Sequence[str] = ()
    """The nodes of one delegate."""
    is_first: bool = False
    """Whether no other delegate runs before it."""
    at_hand: str = ""
    """The node that its compiler was busy with."""
    kernel: str = ""
    """The node of one portable kernel."""
    operator: str = ""
    """That kernel's name."""

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)), "utf-8")

    @staticmethod
    def read(path: Path) -> "FailureLocation":
        try:
            return FailureLocation(**json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError):  # Its writer may have been killed.
            return FailureLocation()


def locations_of(program: ExecutorchProgramManager, method: str) -> dict[int, FailureLocation]:
    """By instruction. The emitter has replaced each emitted node's debug handle with that id."""
    plan, places = plan_of(program.executorch_program, method), {}
    calls = {} if _has_jumps(plan) else dict(enumerate(plan.chains[0].instructions))
    delegates = [i for i, step in calls.items() if isinstance(step.instr_args, schema.DelegateCall)]
    for node in filter(is_call, program.exported_program(method).graph.nodes):
        if (index := node.meta.get("debug_handle")) not in calls:
            continue
        call = calls[index].instr_args
        if index in delegates and is_delegate_call(node):
            inside = computing_nodes(lowered_module(node).original_module.graph)
            places[index] = FailureLocation(
                list(map(name_of, inside)), is_first=index == delegates[0]
            )
        elif isinstance(call, schema.KernelCall):
            operator = plan.operators[call.op_index].name
            if operator.endswith(f"::{op_name(node)}"):  # One that was not emitted kept its handle.
                places[index] = FailureLocation(kernel=name_of(node), operator=operator)
    return places


def location_in_log(program: ExecutorchProgramManager, method: str, said: str) -> FailureLocation:
    """That of the instruction which the runtime's log names."""
    index = clues.failed_instruction(said)
    return (
        FailureLocation()
        if index is None
        else locations_of(program, method).get(index, FailureLocation())
    )


def _has_jumps(plan: schema.ExecutionPlan) -> bool:
    """The nodes of a branch are in a graph of their own, and may bear the names of others."""
    steps = plan.chains[0].instructions
    return any(isinstance(step.instr_args, schema.JumpFalseCall) for step in steps)


@contextlib.contextmanager
def partitions_noted(note: Path) -> Iterator[None]:
    """While a backend compiles a partition, `note` has its place. Lowering is slower for it."""

    def entered(frame: FrameType, event: str, arg: Any) -> Any:
        if frame.f_back is None or frame.f_back.f_code.co_name != "preprocess_multimethod":
            return None
        if not (partition := partition_in([frame])):
            return None
        FailureLocation(delegate=partition).write(note)
        frame.f_trace_lines = False
        return left

    def left(frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            FailureLocation().write(note)
        return left

    before = sys.gettrace()
    sys.settrace(entered)
    try:
        yield
    finally:
        sys.settrace(before)


def run_in_steps(
    program: ExecutorchProgramManager,
    method: str,
    target: Target,
    calls: list[Call],
    steps: Mapping[int, FailureLocation],
    note: Path,
) -> None:
    """Run the program up to each of these instructions, and then with it and its place in `note`.

    Only its plan is cut short, so nothing is lowered again. The first failure is raised.
    """
    with scratch() as folder:
        whole, part = folder / "whole.pte", folder / "part.pte"
        with whole.open("wb") as file:
            write_pte(program, file)
        data = written_data(program, folder)
        for count in sorted({*steps, *(index + 1 for index in steps)}):
            with edited(whole, part) as cut:
                _cut_short(plan_of(cut, method), count)
            steps.get(count - 1, FailureLocation()).write(note)
            with Session(part, method, target, data=data) as session:
                session.call(calls)
    FailureLocation().write(note)


def _cut_short(plan: schema.ExecutionPlan, count: int) -> None:
    """Loading starts every delegate that a plan lists. They are listed in the order of the run."""
    del plan.chains[0].instructions[count:]
    calls = (step.instr_args for step in plan.chains[0].instructions)
    used = (call.delegate_index for call in calls if isinstance(call, schema.DelegateCall))
    del plan.delegates[max(used, default=-1) + 1 :]
