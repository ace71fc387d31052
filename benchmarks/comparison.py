"""ettap and its peers, side by side on the same faults. `python -m benchmarks.comparison --help`

Each tool starts from the exported program. Times are multiples of a plain lowering and run.
"""

import argparse
import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

import ettap
from benchmarks import peers
from benchmarks.accuracy import exported
from benchmarks.faults import Fault, planted
from benchmarks.meter import Reading, lowered, measured, warm_up
from ettap.eager.metrics import same_bits

TOOLS: dict[str, Callable[..., peers.Answer]] = {
    "ettap, unchecked": partial(peers.by_ettap, checked=False),
    "ettap": partial(peers.by_ettap, checked=True),
    "upstream's tap": peers.by_upstream_tap,
    "per-op mode": peers.by_per_op_mode,
    "bisection": peers.by_bisection,
}
PLANTED = {
    "resnet18:fp32": Fault("layer3.0.conv2", "weight", 0.01),
    "resnet18:int8": Fault("layer3.0.conv2", "channel", 0.1),
    "minilm:fp32": Fault("model.encoder.layer.3.intermediate.dense", "weight", 0.01),
}


@dataclass(frozen=True)
class Problem:
    name: str
    program: ExportedProgram
    inputs: tuple[Any, ...]
    precision: str
    culprit: str | None = None
    fault: Fault | None = None


def problems(settings: list[str], cases: Path | None) -> Iterator[Problem]:
    for setting in settings:
        name, precision = setting.split(":")
        given, fault = (*exported(name, precision, "xnnpack"), precision), PLANTED[setting]
        yield Problem(f"{setting}, healthy", *given)
        yield Problem(f"{setting}, {fault.kind} fault", *given, fault.module, fault)
    for file in sorted(cases.glob("*.py")) if cases else ():
        case = runpy.run_path(str(file))
        model, inputs = case["build"]()
        precision = "fp16" if inputs[0].dtype == torch.float16 else "fp32"
        yield Problem(
            file.stem, torch.export.export(model, inputs), inputs, precision, case["CULPRIT"]
        )


def attempt(tool: Callable[..., Any], problem: Problem) -> Any:
    try:
        with planted(*filter(None, [problem.fault])), torch.no_grad():
            return _plain_data(tool(problem.program, problem.inputs, problem.precision))
    except Exception as error:
        return f"fails: {ettap.errors.first_line(error)[:70]}"


def _plain_data(answer: peers.Answer) -> peers.Answer:
    """A tensor that is sent through a pipe needs its sender to stay alive."""
    if not isinstance(answer.outputs, list):
        return answer
    return peers.Answer(answer.modules, answer.builds, [out.numpy() for out in answer.outputs])


def plain(program: ExportedProgram, inputs: Any, precision: str) -> peers.Answer:
    return peers.Answer(frozenset(), 1, list(ettap.run(lowered(program), inputs)))


def described(reading: Reading, base: Reading, problem: Problem) -> str:
    answer = reading.result
    cost = f"{reading.seconds:6.1f} s {reading.seconds / base.seconds:5.2f}x"
    cost += f" {reading.peak / base.peak:5.2f}x memory"
    if isinstance(answer, str):
        return f"{cost}  {answer}"
    outputs = answer.outputs or "-"
    if isinstance(outputs, list):
        is_same = not isinstance(base.result, str) and same_bits(
            *(list(map(torch.from_numpy, side)) for side in (outputs, base.result.outputs))
        )
        outputs = "bitwise" if is_same else "changed"
    if problem.culprit is None:
        verdict = "FALSE ALARM" if answer.modules else "quiet"
    else:
        verdict = (
            "right"
            if problem.culprit in answer.modules
            else "WRONG"
            if answer.modules
            else "MISSED"
        )
    named = " ".join(sorted(answer.modules))
    return f"{cost} {answer.builds:3} builds  {outputs:9}  {verdict:11} {named}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(PLANTED))
    parser.add_argument(
        "--cases", type=Path, help="a folder of Python files, each with build() and CULPRIT"
    )
    parser.add_argument("--rounds", type=int, default=1, help="the quickest of them counts")
    options = parser.parse_args()
    warm_up()
    for problem in problems(options.settings, options.cases):
        tools = {"plain": plain, **TOOLS}
        rounds = [
            {name: measured(partial(attempt, tool, problem)) for name, tool in tools.items()}
            for _ in range(options.rounds)
        ]
        best = {name: min((r[name] for r in rounds), key=lambda r: r.seconds) for name in tools}
        base = best.pop("plain")
        print(f"{problem.name}: plain {base.seconds:.1f} s, {base.peak:.0f} MiB")
        for name, reading in best.items():
            print(f"  {name:17}{described(reading, base, problem)}", flush=True)


if __name__ == "__main__":
    main()
