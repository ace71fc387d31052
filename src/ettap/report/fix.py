"""The result of `ettap.fix`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ettap._files import StrPath
from ettap.errors import EttapError
from ettap.report.blocks import labels
from ettap.report.fix_file import FixFile, Recipe
from ettap.report.report import Report
from ettap.report.tables import Table
from ettap.report.text import as_text
from ettap.report.types import Step
from ettap.report.words import (
    MOST_LISTED,
    decibels,
    in_units,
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
_OBSERVERS = {"minmax": "MinMaxObserver", "histogram": "HistogramObserver"}


@dataclass(frozen=True)
class Cost:
    """A program's delegates, latency and size."""

    delegates: int
    seconds: float | None
    """The least of several calls on this machine. None through a runner, emulator or simulator."""
    size: int = 0
    """Of the .pte and its .ptd, in bytes."""
    delegated: int = 0
    """How many of its layers."""
    layers: int = 0


@dataclass(frozen=True)
class Scaling:
    """A power of two that would keep some operators within fp16's range."""

    module: str
    operator: str
    """The first of them."""
    factor: int
    """What to divide its input by."""
    degree: int
    """The last one's result must then be multiplied by `factor ** degree`. A norm's is 0."""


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
    """The lines to paste into the lowering script. There are none if it is still faulty."""
    before: Report
    after: Report
    cost_before: Cost | None
    """None for a program that does not run."""
    cost_after: Cost | None
    cost_float: Cost | None = None
    """Of the float model behind a quantized one, lowered in the same way."""
    in_fp32: tuple[str, ...] = ()
    """The modules that stay delegated, and are computed in fp32."""
    scalings: tuple[Scaling, ...] = ()
    """A change to the model that would do in place of fp32 or the CPU. It was not built."""
    without_passes: tuple[str, ...] = ()
    """The converter's passes that are left out."""
    cpu_only: bool = False
    program: Any = None
    """The mended `ExecutorchProgramManager` that was run and checked. None if it is faulty."""
    recipe: Recipe = Recipe()  # noqa: RUF009
    """What is changed for all quantized layers."""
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
    stopped: str = ""
    """Why the search went no further, if the model is not mended."""
    advice: tuple[str, ...] = ()
    """What to change in the exporter's own terms, line by line."""
    _file: FixFile = field(kw_only=True)

    @property
    def has_failed(self) -> bool:
        """Whether the model is still faulty, and misses the user's target if there is one."""
        return self.after.verdict == "faulty" and not self.verified

    def save(self, path: StrPath) -> None:
        """Write the fix as a small JSON file, for `ettap apply`."""
        if self.has_failed:
            raise EttapError(f"There is no fix to save: {reasons(self.after)[0]}")
        self._file.save(path)

    def __repr__(self) -> str:
        return "\n".join(map(printable, (*self._lines(), *self.advice)))

    def _steps(self) -> str:
        kept = {
            "off the delegate": self.modules,
            "in float": self.in_float,
            "at a finer precision": self.finer,
            "in fp32": self.in_fp32,
        }
        observer, group_size = self.recipe.observer, self.recipe.group_size
        return ", and ".join(
            [f"leaving out the converter's pass {name}" for name in self.without_passes]
            + ["quantizing the weights per channel"] * self.recipe.per_channel
            + ([f"quantizing the weights in groups of {group_size}"] if group_size else [])
            + ([f"calibrating with {_OBSERVERS[observer]}"] if observer else [])
            + ([f"setting the range of {some_of(list(self.ranges))}"] if self.ranges else [])
            + [f"keeping {_named(names)} {where}" for where, names in kept.items() if names]
            + ([_COMPRESSIONS[self.compression]] if self.compression else [])
            + ["using the CPU alone"] * self.cpu_only
        )

    def _lines(self) -> Iterator[str]:
        steps, reason = self._steps(), reasons(self.after)[0]
        if self.verified and not steps:
            but = "the metric is met as it is. But: " * (self.before.verdict != "healthy")
            yield f"NOTHING TO FIX: {but}{reason}"
        elif self.verified:
            fixed = f"FIXED: by {steps}. It was lowered again, run and checked."
            yield qualified(fixed, self.after.simulated)
        elif steps and not self.has_failed:
            yield f"NOT VERIFIED: after {steps}: {reason}"
        else:
            yield f"NOT FIXED: {f'{steps} did not help enough: ' * bool(steps)}{reason}"
        if not self.verified and (self.has_failed or not steps):
            yield f"Why it stopped: {self.stopped or _no_remedy(self.after)}"
        if not steps:
            return
        yield ""
        if self.code:
            yield from (*(f"    {line}".rstrip() for line in self.code.splitlines()), "")
        yield from (
            f"The fault: {x}" for x in reasons(self.before) if self.before.verdict != "healthy"
        )
        if self.needs:
            yield (
                f"{listed(self.modules)} is right alone. It goes wrong only when it is delegated "
                f"together with {listed(self.needs)}."
            )
        if self.ranking:
            scores = (f"{name_of(module)} {score:.6g}" for module, score in self.ranking)
            yield f"The metric, with one culprit mended: {', '.join(scores)}."
        yield from [""] * (self.before.verdict != "healthy")
        yield from (*as_text([self._table().for_terminal()]).splitlines(), "")
        yield from filter(None, [self.held_back])
        yield from _scaling_lines(self.scalings)

    def _table(self) -> Table:
        columns = {
            "before": _figures(self.before, self.cost_before),
            "after": _figures(self.after, self.cost_after),
        }
        if loss := self.before.loss:
            own = {} if loss.float_score is None else {"score": f"{loss.float_score:.6g}"}
            columns = {"float": own | _cost_figures(self.cost_float)} | columns
        names = dict.fromkeys(name for column in reversed(columns.values()) for name in column)
        lines = [(name, *(column.get(name, "") for column in columns.values())) for name in names]
        return Table(("", *columns), lines, range(1, len(columns) + 1), [False] * len(lines))


def _named(modules: Sequence[str]) -> str:
    return some_of(labels(modules) if len(modules) > MOST_LISTED else modules)


def _figures(report: Report, cost: Cost | None) -> dict[str, str]:
    if report.failure:
        return {"fails at": report.failure.stage}
    outputs, loss = report.outputs, report.loss
    against, sqnr = ("the float model", loss.sqnr) if loss else (outputs.against, outputs.sqnr)
    found = {} if outputs.score is None else {"score": f"{outputs.score:.6g}"}
    found |= {"KL divergence": f"{report.language.kl:.3g}"} if report.language else {}
    return found | {f"outputs against {against}": decibels(sqnr)} | _cost_figures(cost)


def _cost_figures(cost: Cost | None) -> dict[str, str]:
    if cost is None:
        return {}
    return {
        "size": in_units(cost.size),
        "layers delegated": f"{cost.delegated} of {cost.layers}",
        "delegates": str(cost.delegates),
    } | ({"latency on this machine": f"{cost.seconds * 1000:.3g} ms"} if cost.seconds else {})


def _scaling_lines(scalings: Sequence[Scaling]) -> Iterator[str]:
    if scalings:
        yield "Scaling would keep these in fp16. That was worked out in PyTorch, and not built:"
    alike: dict[tuple[str, int, int], list[str]] = {}
    for each in scalings:
        alike.setdefault((each.operator, each.factor, each.degree), []).append(each.module)
    for (operator, factor, degree), modules in alike.items():
        where, verb = listed(labels(modules)), "multiply" if degree > 0 else "divide"
        if degree == 0:
            yield f"  Divide the input of {where} by {factor}. The result stays the same."
        else:
            yield (
                f"  In {where}, divide the input of {operator} by {factor}, and {verb} the first "
                f"result that fits by {factor ** abs(degree)}."
            )


def _no_remedy(report: Report) -> str:
    if report.loss and report.loss.is_faithful and not report.culprits:
        return "To search for a mix of precisions, ettap needs a metric or evaluate=, and a target."
    if any(culprit.kind == "quantization" for culprit in report.culprits):
        return (
            "To keep a layer in float, ettap must quantize the model itself: pass the float model, "
            "and your quantizer as quantize=."
        )
    if report.verdict == "inconclusive":
        return "No layer is proved to be at fault, so there is none to keep off the delegate."
    if any(culprit.is_delegated for culprit in report.culprits):
        return "Every cure that ettap has for this layer was tried."
    return "No delegated layer is at fault, so keeping one off the delegate cannot help."
