"""The sentences that every form of a report shares."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ettap.report import language
from ettap.report.blocks import by_cause
from ettap.report.types import Culprit, OutputCheck, Row, Runs

if TYPE_CHECKING:
    from ettap.report.report import Report

MOST_LISTED = 5
MODEL = "MODEL"
LEGEND = (
    "SQNR, higher is better. local: this layer's own error; floor: what rounding explains; "
    "accumulated: all so far."
)
SIMULATED = (
    "Simulated: the converted program was checked, and not the backend's compiler, its kernels "
    "or any device."
)
OR_ANOTHER = "(or another layer of its stretch) "
_NO_RATIO = "there is no ratio: NaN, Inf or a shape differs, or the reference is all zeros"
_FIDELITY = {
    "bitwise": "the outputs are bitwise equal to the untapped program's",
    "changed": "the taps changed the outputs",
    "unchecked": "the outputs were not compared with an untapped program's",
}


def legend(report: "Report") -> str:
    return (
        "SQNR of each layer's own error, on each core; higher is better."
        if report.cores
        else LEGEND
    )


def reasons(report: "Report") -> list[str]:
    """Why the verdict is what it is. There is at least one."""
    unexplained = [] if report.culprits else report.outputs.problems
    first, *others = [
        *_headlines(report),
        *(cause.message for cause in report.causes),
        *(f"The outputs {problem}." for problem in unexplained),
        *(
            [f"The program fails at {report.failure.stage}, and no layer could be named."]
            if report.failure and not (report.culprits or report.causes)
            else []
        ),
        *report.doubts,
    ] or [_proved(report)]
    return [qualified(first + _both_sides(report), report.simulated), *others]


def _both_sides(report: "Report") -> str:
    if (loss := report.loss) is None:
        return ""
    backend = {
        True: "The backend is faithful",
        False: "The program is not faithful to its model",
        None: "The backend is not proved faithful",
    }[loss.is_faithful]
    cost = f"with {loss.to} the outputs are at {decibels_or_why(loss.sqnr)} against the float model"
    if found := report.language:
        cost = f"the KL divergence from {found.against} is {language.nats(found.kl)}"
    if loss.float_score is not None and report.outputs.score is not None:
        cost += f", and score {report.outputs.score:.4g} where that scores {loss.float_score:.4g}"
    return f" {backend}; {cost}."


def qualified(sentence: str, is_simulated: bool) -> str:
    return f"{sentence} {SIMULATED}" if is_simulated else sentence


def _proved(report: "Report") -> str:
    others = sum(row.status != "ok" for row in report.rows)
    if others or not report.rows:
        but = f"; {others} of the {len(report.rows)} values differ without harm" if others else ""
        return f"Every output is reached through layers that match PyTorch or do no harm{but}."
    return f"All {len(report.rows)} observed values match PyTorch within their precision."


def findings(report: "Report") -> list[tuple[str, list[str]]]:
    """For each cause, a title and the lines of its evidence."""
    return [(title(first), evidence(first, others)) for first, *others in by_cause(report.culprits)]


def _headlines(report: "Report") -> Iterator[str]:
    for first, *others in by_cause(report.culprits):
        same = f" The same goes for {listed(list(map(full_name, others)))}." if others else ""
        yield headline(first, in_calls=report.calls > 1) + same


def headline(culprit: Culprit, *, in_calls: bool = False) -> str:
    """For example: layer3.1.conv2, model.py line 88, is computed wrongly by XNNPACK."""
    place = f", {where}," if (where := _operator_and_line(culprit)) else ""
    needs = f" together with {listed(culprit.needs)}" if culprit.needs else ""
    call = f" (call {culprit.call})" if in_calls and not math.isnan(culprit.local_sqnr) else ""
    name = place_of(culprit.method, culprit.module)
    cores = f" It fails on the {listed(culprit.cores)}." if culprit.cores else ""
    return f"{name}{place} {culprit.problem}{needs}{call}.{cores}{origin(culprit)}"


def _operator_and_line(culprit: Culprit) -> str:
    """For example: its softmax at model.py line 88."""
    file, _, line = (_users_line(culprit) or "").rpartition(":")
    operator = f"its {_plain_name(culprit.operator)}" * bool(culprit.operator)
    return " at ".join(filter(None, (operator, file and f"{os.path.basename(file)} line {line}")))


def full_name(layer: Culprit) -> str:
    """For a list: with its operator and line, if its module's path is not enough."""
    where = f" ({_operator_and_line(layer)})" if layer.operator else ""
    return place_of(layer.method, layer.module) + where


def origin(culprit: Culprit) -> str:
    passes = " and ".join((culprit.introduced_by or "", *culprit.also_introduced_by))
    return {
        None: f" Inside it, {culprit.hazard}."
        if culprit.hazard and culprit.kind == "precision"
        else "",
        "translation": " The fault is in the translation of the operator itself, and in no pass.",
        "pass": f" It is right without the converter's {passes}.",
        "runtime": " In simulation it is right, so the converter did not do this.",
    }[culprit.introduced_in]


def _users_line(culprit: Culprit) -> str | None:
    """A report of version 1 may name one of torch's own files, which tells nothing."""
    source = culprit.source or ""
    return None if "/torch/nn/" in source or "/torch/_" in source else culprit.source


def title(culprit: Culprit) -> str:
    name = f"{place_of(culprit.method, culprit.module)} ({culprit.kind})"
    if math.isnan(culprit.local_sqnr):
        return name
    call = f" in call {culprit.call}" if culprit.call else ""
    return f"{name}: local SQNR {decibels(culprit.local_sqnr)}{call}{_range(culprit)}"


def evidence(culprit: Culprit, alike: Sequence[Culprit] = ()) -> list[str]:
    module = f"the {culprit.module_class} at {name_of(culprit.module)}" * bool(culprit.module_class)
    lines = [_users_line(culprit) or module, *culprit.arguments[: 2 * MOST_LISTED]]
    if len(culprit.modules) > 1:
        lines.insert(1, f"its stretch: {', '.join(map(name_of, culprit.modules))}")
    if culprit.lowered_to:
        lines.append(f"it became: {', '.join(culprit.lowered_to)}")
    if culprit.mismatches:
        lines.append(f"{culprit.mismatched_share:.2%} of the elements mismatch; the first are:")
        lines += [
            f"  {list(item.index)}: expected {item.reference:.7g}, got {item.actual:.7g}"
            for item in culprit.mismatches
        ]
    lines += [f"the same fault: {full_name(other)}" for other in alike]
    lines += [borne_out(culprit), culprit.advice and f"Next: {culprit.advice}"]
    return list(filter(None, lines))


def borne_out(culprit: Culprit) -> str:
    """Its witness and its effect. A report from before version 4 has neither."""
    said = "; ".join(filter(None, (culprit.witness, culprit.effect)))
    return said and f"Evidence: {said}."


def facts(report: "Report") -> Iterator[str]:
    """What follows the culprits in every report, line by line."""
    if report.language:
        yield from language.lines(report.language)
    if report.text:
        yield language.continued(report.text)
    for each in report.cores:
        sqnr = "" if math.isnan(each.sqnr) else f"; outputs {decibels(each.sqnr)}"
        yield f"On the emulated {each.core}: {each.verdict}{sqnr}."
    for method, outputs in report.outputs_by_method.items():
        yield f"Outputs of {method}: {_distance(outputs)}."
    builds = f" Builds: {report.builds}." * bool(report.builds)
    if report.failure:
        yield f"The program fails at {report.failure.stage}.{builds} It said:"
        yield from (f"  {line}" for line in report.failure.message.splitlines())
    else:
        if not report.outputs_by_method:
            yield f"Outputs: {_distance(report.outputs)}."
        problems = report.outputs.problems if report.culprits else ()
        yield from (f"  The outputs {problem}." for problem in problems)
        yield f"Fidelity: {report.fidelity}; {_FIDELITY[report.fidelity]}.{builds}"
    if any(MODEL in culprit.advice for culprit in report.culprits):
        yield (
            f"{MODEL} is your .pt2, factory or `-- command`, with its flags. In Python, ettap.fix "
            "and ettap.repro take the arguments of ettap.diagnose."
        )
    if report.shipped:
        host, device = _tally(report.shipped.host), _tally(report.shipped.device)
        where = "in simulation" if report.simulated else "on the host"
        yield f"The shipped file: {where} {host}; on the device {device}."
    yield from (f"Note: {note}" for note in report.notes)


def _distance(outputs: OutputCheck) -> str:
    score = "" if outputs.score is None else f"; metric {outputs.score:.6g}"
    return f"{decibels_or_why(outputs.sqnr)} against {outputs.against} in PyTorch{score}"


def details(report: "Report", *, in_full: bool = False) -> Iterator[str]:
    """The lines that go with the table: the worst losses, and what was not compared."""
    if report.quantization:
        kind = "quantization " * (report.loss is None or report.loss.to == "quantization")
        yield f"The most harmful {kind}losses, each as the outputs' SQNR if it were the only one:"
        for loss in report.quantization[:MOST_LISTED]:
            yield f"  {full_name(loss)}: {harm_of(loss)}"
    if report.unmatched:
        yield f"Not compared ({len(report.unmatched)}):"
        for item in report.unmatched[: None if in_full else MOST_LISTED]:
            yield f"  {item.name} in {name_of(item.module)}: {item.reason}"


def harm_of(loss: Culprit) -> str:
    if (harm := loss.harm) is None:
        return f"not tried; its local SQNR is {decibels_or_why(loss.local_sqnr)}{_range(loss)}"
    sides = {"weights": harm.weights, "activations": harm.activations}
    apart = ", ".join(
        f"{name} {decibels(x)}" for name, x in sides.items() if x is not None and x > -math.inf
    )
    return (
        decibels_or_why(harm.sqnr) + f" ({apart})" * bool(apart) + f"; {harm.why}" * bool(harm.why)
    )


def decibels(sqnr: float) -> str:
    if math.isnan(sqnr):
        return "not compared"
    return {math.inf: "exact", -math.inf: "-inf dB"}.get(sqnr, f"{sqnr:z.1f} dB")


def decibels_or_why(sqnr: float) -> str:
    """For a sentence or a ranking, where no table row says why a figure is not finite."""
    return decibels(sqnr) + f" ({_NO_RATIO})" * (sqnr == -math.inf)


def in_units(size: float) -> str:
    """A number of bytes."""
    power = min(3, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def name_of(module: str) -> str:
    return module or "(top level)"


def place_of(method: str, module: str) -> str:
    return name_of(module) if method == "forward" else f"{name_of(module)} in {method}()"


def listed(modules: Sequence[str]) -> str:
    *first, last = map(name_of, modules)
    return f"{', '.join(first)} and {last}" if first else last


def some_of(names: Sequence[str]) -> str:
    more = len(names) - MOST_LISTED
    return listed([*names[:MOST_LISTED], f"{more} more"] if more > 1 else names)


def operators(row: Row) -> str:
    return " ".join(map(_plain_name, row.ops))


def _plain_name(operator: str) -> str:
    return operator.strip("_").removeprefix("native_").split("_legit")[0]


def printable(words: str) -> str:
    """A user's name must not steer a terminal, or break a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in words)


def _tally(runs: Runs | None) -> str:
    if runs is None:
        return "not run"
    return f"wrong in {runs.wrong} of {runs.count} runs, at worst {decibels(runs.sqnr)}"


def _range(culprit: Culprit) -> str:
    if culprit.range is None:
        return ""
    (low, high), (least, most) = culprit.range.representable, culprit.range.needed
    return (
        f"; its range is [{low:.4g}, {high:.4g}], the float values span [{least:.4g}, {most:.4g}], "
        f"{culprit.range.clipped_share:.1%} are clipped"
    )
