"""The result of `ettap.fix`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ettap._files import StrPath
from ettap.errors import EttapError
from ettap.report.fix_file import FixFile
from ettap.report.report import Report
from ettap.report.types import Step
from ettap.report.words import (
    decibels_or_why,
    listed,
    name_of,
    printable,
    qualified,
    reasons,
    some_of,
)

_COMPRESSIONS = {
    "per_block": "compressing the weights in blocks of 32",
    "int8": "compressing the weights to 8 bits",
    "none": "leaving the weights uncompressed",
}


@dataclass(frozen=True)
class Cost:
    """A program's delegates, latency and size."""

    delegates: int
    seconds: float | None
    """The least of several calls on this machine. None through a runner, or in simulation."""
    size: int = 0
    """Of the .pte, in bytes."""


@dataclass(frozen=True, repr=False)
class Fix:
    """A change that mends a model, with the reports before and after. Print it to read it."""

    verified: bool
    """Whether the model was lowered again in this way, run, and found right."""
    partitioner: Any
    """To lower with: one, or a list if a list was given; for several methods, a dict of lists."""
    quantizer: Any
    """To quantize with, if a PT2E quantization was changed; otherwise None."""
    nodes: tuple[str, ...]
    """The operators that are kept off the delegate."""
    modules: tuple[str, ...]
    """Their modules."""
    in_float: tuple[str, ...]
    needs: tuple[str, ...]
    """The other modules without which the fault does not show."""
    ranking: tuple[tuple[str, float], ...]
    """With a metric: each culprit, and the score when it alone is mended. The best is first."""
    code: str
    """The lines to paste into the lowering script."""
    before: Report
    after: Report
    cost_before: Cost | None
    """None for a program that does not run."""
    cost_after: Cost | None
    in_fp32: tuple[str, ...] = ()
    """The modules that stay delegated, and are computed in fp32."""
    without_passes: tuple[str, ...] = ()
    """The converter's passes that are left out."""
    cpu_only: bool = False
    program: Any = None
    """The mended `ExecutorchProgramManager` that was run and checked. None if it is faulty."""
    finer: tuple[str, ...] = ()
    """The modules with dynamic or 16-bit activations, or with 8-bit weights in place of 4."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The activations that get another range than calibration's."""
    curve: tuple[Step, ...] = ()
    """Score against size, for each mix of precisions that was tried in PyTorch."""
    held_back: str = ""
    """The score on data that the search has not seen, or why there is none, in words."""
    compression: str | None = None
    """How the converter now compresses weights: "per_block", "int8" or "none"."""
    advice: tuple[str, ...] = ()
    """What to change in the exporter's own terms, or why there was no search, line by line."""
    _file: FixFile = field(kw_only=True)

    def save(self, path: StrPath) -> None:
        """Write the fix as a small JSON file, for `ettap apply`."""
        if self.after.verdict == "faulty" and not self.verified:
            raise EttapError(f"There is no fix to save: {reasons(self.after)[0]}")
        self._file.save(path)

    def __repr__(self) -> str:
        return "\n".join(map(printable, (*self._lines(), *self.advice)))

    def _lines(self) -> Iterator[str]:
        kept = {
            "off the delegate": self.modules,
            "in float": self.in_float,
            "at a finer precision": self.finer,
            "in fp32": self.in_fp32,
        }
        steps = ", and ".join(
            [f"leaving out the converter's pass {name}" for name in self.without_passes]
            + ([f"setting the range of {some_of(list(self.ranges))}"] if self.ranges else [])
            + [f"keeping {some_of(names)} {where}" for where, names in kept.items() if names]
            + ([_COMPRESSIONS[self.compression]] if self.compression else [])
            + ["using the CPU alone"] * self.cpu_only
        )
        if not steps:
            reason = reasons(self.before)[0]
            if not self.verified:
                yield f"NOT FIXED: {reason}"
                yield from [_no_remedy(self.before)] * (not self.advice)
            elif self.before.verdict == "healthy":
                yield f"NOTHING TO FIX: {reason}"
            else:
                yield f"NOTHING TO FIX: the metric is met as it is. But: {reason}"
            return
        if self.verified:
            fixed = f"FIXED: by {steps}. It was lowered again, run and checked."
            yield qualified(fixed, self.after.simulated)
        elif self.after.verdict == "inconclusive":
            yield f"NOT VERIFIED: after {steps}: {reasons(self.after)[0]}"
        else:
            yield f"NOT FIXED: {steps} did not help enough: {reasons(self.after)[0]}"
        yield from ("", *(f"    {line}".rstrip() for line in self.code.splitlines()), "")
        yield from (f"The fault: {reason}" for reason in reasons(self.before))
        if self.needs:
            yield (
                f"{listed(self.modules)} is right alone. It goes wrong only when it is delegated "
                f"together with {listed(self.needs)}."
            )
        if self.ranking:
            scores = (f"{name_of(module)} {score:.6g}" for module, score in self.ranking)
            yield f"The metric, with one culprit mended: {', '.join(scores)}."
        yield f"Before: {_state(self.before, self.cost_before)}."
        yield f"After:  {_state(self.after, self.cost_after)}."
        yield from filter(None, [self.held_back])


def _no_remedy(report: Report) -> str:
    if report.curve:
        return (
            f"No mix of precisions is good enough. The best scores {max(report.curve).score:.6g}."
        )
    if report.loss and report.loss.is_faithful and not report.culprits:
        return "To search for a mix of precisions, ettap needs a metric or evaluate=, and a target."
    if any(culprit.kind == "quantization" for culprit in report.culprits):
        return (
            "To keep a layer in float, ettap must quantize the model itself: pass the float model, "
            "and your quantizer as quantize=."
        )
    if report.verdict == "inconclusive":
        return "No layer is proved to be at fault, so there is none to keep off the delegate."
    return "No delegated layer is at fault, so keeping one off the delegate cannot help."


def _state(report: Report, cost: Cost | None) -> str:
    if report.failure:
        return f"it fails at {report.failure.stage}"
    sqnr, against = report.outputs.sqnr, report.outputs.against
    near = "equal to" if sqnr == math.inf else f"at {decibels_or_why(sqnr)} against"
    parts = [f"outputs {near} {against}"]
    parts += [] if report.outputs.score is None else [f"metric {report.outputs.score:.6g}"]
    parts += [f"{cost.size / 2**20:.3g} MiB"] if cost and (report.curve or report.loss) else []
    parts += [f"{cost.delegates} delegate(s)"] if cost else []
    parts += [f"{cost.seconds * 1000:.3g} ms a call"] if cost and cost.seconds else []
    return ", ".join(parts)
