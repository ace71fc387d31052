"""The sentences of a verdict."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ettap.judge.status import Finding, Proof, Witness
from ettap.measure.evidence import Check, Comparison, Forecast, Measurement, Run
from ettap.report.types import Culprit, Loss
from ettap.report.words import MOST_LISTED, OR_ANOTHER, decibels_or_why, full_name

_KEEP_OFF = "`ettap fix MODEL` keeps it off the delegate and checks the result"
AGAIN = "and run `ettap diagnose MODEL` again."
_IF_DELEGATED = (
    "If it is delegated, `ettap fix MODEL` keeps it in fp32 or off the delegate, and checks the "
    "result."
)
_ADVICE = {
    "backend": f"{_KEEP_OFF}; `ettap repro MODEL` writes a bug report.",
    "converter": "`ettap fix MODEL` leaves that pass out and checks the result; "
    "`ettap repro MODEL` writes a bug report.",
    "kernel": "`ettap repro MODEL` writes a bug report for ExecuTorch.",
    "pass": f"Leave out your graph passes one by one, or write the layer otherwise, {AGAIN}",
    "export": f"Write the layer otherwise, {AGAIN}",
    "quantization": "`ettap fix MODEL` finds the cheapest mix of precisions that is good enough.",
    "precision": f"Give it a wider float type, or scale its inputs. {_IF_DELEGATED}",
}
_CANCELS = (
    "Write it so that no two nearly equal values are subtracted, as (x - x.mean()) ** 2 does for a "
    f"variance, or compute all that leads to it in a wider type, {AGAIN}"
)
_COARSE_SCALES = (
    "Its blocks differ too much in size for that format. Even them out, or quantize this layer per "
    f"channel with more bits, {AGAIN}"
)
_NO_BITS_HELP = (
    "No number of bits cures this. Write the layer otherwise, or take that pass out of the "
    f"quantizer, {AGAIN}"
)
_UNSET = f"Write to the buffer before you read it, or mask what is unwritten. Or {_KEEP_OFF}."
_A_TARGET = "--metric top1 --min-score 0.9, for example, or evaluate= with max_drop="
_STAGES: dict[Check, str] = {
    "passes": "Between the exported graph and the edge graph: ",
    "quantizer": "Between the float graph and the one that the quantizer prepared: ",
}
_WITNESSES: dict[Check, str] = {
    "run": "its error alone, added to a run in PyTorch, makes that of the outputs",
    "untapped": "a tap before it mends the program, and without that tap its stretch is wrong",
    "memory": "with a place of their own for these two values, the outputs are right",
    "state": "PyTorch, started from zeros too, gives other outputs than from the buffer's values",
    "export": "the exported graph and the module, both run in PyTorch, give other outputs",
    "criteria": "its error alone, added to a run in PyTorch, does more harm than any other",
    "overflow": "the float model needs more range here than fp16 has",
}
_CHECKS: dict[Check, str] = {
    "run": "a run of the tapped program",
    "untapped": "the comparison with the untapped program",
    "memory": "the check of the memory plan",
    "layout": "the check of the inputs' layout",
    "state": "the check of the buffers' initial values",
    "passes": "the check of the graph passes",
    "quantizer": "the check of the quantizer's own passes",
    "export": "the comparison with the module",
    "criteria": "the check of your criteria",
    "overflow": "the search for an overflow that the float model does not have",
    "shipped": "a run of the shipped file, which cannot run here. Pass a runner",
}


def with_advice(culprit: Culprit) -> Culprit:
    advice = _ADVICE["converter" if culprit.introduced_by else culprit.kind]
    return culprit if culprit.advice else replace(culprit, advice=advice)


def of_the_stage(run: Run, problem: str) -> str:
    """The report's own outputs are held against the quantized model, which has this fault too."""
    is_early = run.outputs.check == "quantizer"
    return f"of the graph that the quantizer prepared {problem}" if is_early else problem


def in_narrow_floats(culprit: Culprit, who: str) -> str:
    """The problem of a layer that is right in fp32."""
    if culprit.kind == "precision":
        return culprit.problem.removeprefix(OR_ANOTHER)
    return f"is too inexact in the fp16 operators that {who} makes of it; in fp32 it is right"


def blamed(finding: Finding, run: Run) -> tuple[Culprit, ...]:
    """None for an output that differs from its own tap: no layer lies between the two."""
    item, witness = finding.measurement, finding.witness
    if item.holds == "output" or witness is None:
        return ()
    said = {"witness": _witness(item, witness), "effect": _effect(item, run)}
    if item.inside:  # Their witnesses are inside the branch too.
        return tuple(replace(culprit, effect=said["effect"]) for culprit in item.inside)
    suspect = replace(item.suspect, **said)  # type: ignore[arg-type]
    if run.outputs.check == "quantizer":
        suspect = replace(suspect, advice=_NO_BITS_HELP)
    if suspect.problem:
        return (suspect,)
    if item.holds == "buffer":
        what = "is stale: it lacks" if item.is_stale else "was overwritten: it does not hold"
        call = min(suspect.call + 1, len(run.calls) - 1)
        writer = "the call before" if call > suspect.call else "the call"
        name = item.name.removeprefix("buffer ")
        problem = f"has a buffer, {name}, that {what} what {writer} wrote"
        return (replace(suspect, problem=problem, call=call),)
    if item.unset_buffer and _is_right_in_later_calls(item, run):
        problem = (
            f"reads the buffer {item.unset_buffer!r}, which does not start with its initial value "
            f"in {suspect.computed_by}"
        )
        return (replace(suspect, problem=problem, advice=_UNSET),)
    if witness.kind == "stretch" and witness.reader:
        modules = dict.fromkeys((*suspect.modules, *witness.reader.suspect.modules))
        suspect = replace(suspect, modules=tuple(modules))
    is_unclear = item.is_unclear or len(suspect.modules) > len(item.suspect.modules)
    suspect = _with_its_problem(suspect, finding)
    problem = OR_ANOTHER * is_unclear + suspect.problem
    if item.unseen_buffer:
        problem += f", or else the buffer {item.unseen_buffer!r} lost what the call before wrote"
    return (replace(suspect, problem=problem),)


def _is_right_in_later_calls(item: Measurement, run: Run) -> bool:
    later = [m for call in run.calls[1:] for m in call.measurements if m.name == item.name]
    return bool(later) and not any(m.is_doubtful for m in later if not m.skips)


def _with_its_problem(suspect: Culprit, finding: Finding) -> Culprit:
    item, who = finding.measurement, suspect.computed_by
    backend = who.partition("'s converter")[0]  # It only chose the type.
    if item.cancels:
        problem = "cancels: its inputs are so alike that little but their rounding is left"
        return replace(suspect, kind="precision", problem=problem, advice=_CANCELS)
    if finding.status == "imprecise" and item.rounds_scales:
        problem = f"loses {_share(item)} where {backend} rounds the scales of its weights' blocks"
        return replace(suspect, kind="precision", problem=problem, advice=_COARSE_SCALES)
    if finding.status == "imprecise" and item.scale_by > 0:
        problem = f"loses {_share(item)} where {backend} flushes fp16 values below 6.1e-05 to zero"
        return replace(suspect, kind="precision", problem=problem, advice=_scale(item.scale_by))
    if finding.status == "imprecise":
        problem = f"loses {_share(item)} to rounding in {backend}: the outputs' main error"
        return replace(suspect, kind="precision", problem=problem)
    if suspect.kind == "pass":
        return replace(suspect, problem=f"is changed by {who}")
    if item.overflows:
        problem = f"has an fp16 overflow in {backend}: it needs values past 65504"
        return replace(suspect, kind="precision", problem=problem, advice=_scale(item.scale_by))
    problem = f"is computed wrongly by {who}"
    if item.makes:
        problem += f": it makes {item.makes} from finite inputs"
    elif item.lacks_nan:
        problem += ": it gives a number where PyTorch gives NaN"
    return replace(suspect, problem=problem)


def _scale(power: int) -> str:
    """With no power, the usual advice holds."""
    return f"{_how_far(power)} Or give it a wider float type. {_IF_DELEGATED}" if power else ""


def _how_far(power: int) -> str:
    return f"Scale its values {'up' if power > 0 else 'down'} by a factor of {2 ** abs(power)}."


def on_arm(forecast: Forecast) -> str:
    what = "lose too much in a long fp16 sum"
    if forecast.scale_by:
        what = (
            "have small fp16 values flushed to zero" if forecast.scale_by > 0 else "overflow fp16"
        )
    harm = "are ruined" if forecast.sqnr == -math.inf else _state(forecast.sqnr)
    cure = f"{_how_far(forecast.scale_by)} " if forecast.scale_by else ""
    return (
        f"{full_name(forecast.layer)} is right here, but on most Arm phones it would {what}. "
        f"Worked out in PyTorch, the outputs there {harm}. {cure}"
        "To settle it, run `ettap setup arm` once, and then `ettap diagnose` with "
        "`--device cortex-a76`."
    )


def _witness(item: Measurement, witness: Witness) -> str:
    if witness.reader is None:
        if witness.kind == "shipped":
            return f"the wrong value is the program's own {item.name}"
        if item.cancels:
            return "in fp64 the model is sound, and this value alone makes the outputs' error"
        if item.unset_buffer:
            return "what it read would spoil the outputs, and they are off"
        if item.overflows:
            return "in PyTorch it needs more range than fp16 has, and the outputs are off"
        return "the outputs show the error that it would cause"
    reader = witness.reader.name if witness.reader.row is None else _place(witness.reader)
    if witness.kind == "stretch":
        return f"{reader}, which reads it, is wrong too when the two are measured together"
    return f"its error shows in {reader}" + ", which reads it" * bool(witness.reader.row)


def _effect(item: Measurement, run: Run) -> str:
    if item.harm is None:
        return f"with all errors together, the outputs {_state(run.outputs.sqnr)}"
    if item.harm >= run.harmless_db:
        return "on these inputs it moves the outputs by no more than rounding does"
    return f"with this error alone, the outputs {_state(item.harm)}"


def _state(sqnr: float) -> str:
    return f"are at {decibels_or_why(sqnr)}"


def shown_by(found: Comparison, suspect: Culprit) -> Culprit:
    """A culprit that a search has found for outputs that are wrong."""
    return replace(
        suspect,
        witness=suspect.witness or _WITNESSES.get(found.check, "the outputs show its error"),
        effect=suspect.effect or f"the outputs {found.problems[0]}",
    )


def gaps(run: Run, proof: Proof) -> Iterator[str]:
    """What the proof lacks: the first value of each kind, or else outputs that are near."""
    said = dict[str, str]()
    for name, finding in proof.gaps.items():
        place = name if finding is None else _place(finding.measurement)
        said.setdefault(_gap(finding), place)
    if len(said) > 1:
        said.pop(_FOLLOWS, None)
    stage = _STAGES.get(run.outputs.check, "")
    yield from (stage + text.format(place) for text, place in said.items())
    if not said and not run.distance >= run.near_db:
        yield (
            f"{stage}Every layer is within its rounding, yet the outputs {_state(run.distance)}. "
            "The model magnifies small errors on these inputs. Try real inputs or a wider type, "
            f"or say what is good enough: {_A_TARGET}."
        )


_FOLLOWS = "The values that {} reads are not proved right."


def _gap(finding: Finding | None) -> str:
    if finding is None:
        return "The run does not show {}, so it is not proved right. Use taps_as_outputs=True."
    item = finding.measurement
    if finding.status == "unjudged" and item.reads_unverified_input and item.coarse is None:
        return (
            "{} is off, but the run does not say which inputs it had, and they may not be the "
            "record's. Run it again with `ettap run`, which records them."
        )
    if finding.status in ("unjudged", "imprecise") and item.coarse == "thinned":
        return (
            "Several layers share the tap on {}, and below fp32 their rounding can hide a small "
            "fault. Raise tap_budget, or choose more taps with taps=, unless the backend "
            "refuses them."
        )
    if finding.status == "unjudged" and item.coarse == "fused":
        return (
            "Several quantized layers share the tap on {}, and their rounding can hide a small "
            "fault. Tap each of them; `ettap diagnose` tries that with its default taps."
        )
    if finding.status == "unconfirmed":
        return (
            "The tap on {} differs from PyTorch's value, but neither the next layers nor the "
            "outputs show that. Try other inputs; or `ettap ablate`, which needs no taps."
        )
    if finding.status in ("unjudged", "imprecise"):
        return (
            "{} is far from PyTorch's value. Rounding could do that here, and so could a fault. "
            "Try other inputs, or a finer precision for this layer."
        )
    if finding.status == "suspect":
        return "{} treats NaN or Inf otherwise than PyTorch does."
    if math.isnan(item.excess):
        return "PyTorch cannot run {} on the values that the runtime gave it."
    return _FOLLOWS


def needs_a_criterion(loss: Loss) -> str:
    return (
        f"So much is lost to {loss.to} that the model may be useless. Say what is good enough: "
        f"{_A_TARGET}."
    )


def not_made(check: Check) -> str:
    return f"The proof lacks {_CHECKS[check]}."


def not_close(found: Comparison) -> str:
    if found.check == "untapped":
        return (
            "The taps changed the outputs by more than a few roundings, and that may hide a fault. "
            "Choose taps that leave the fusions alone."
        )
    where = (
        "The shipped file's outputs are"
        if found.check == "shipped"
        else f"In {_CHECKS[found.check]}, the outputs are"
    )
    return (
        f"{where} at {decibels_or_why(found.sqnr)}. Rounding could do that, and so could a fault."
    )


def doubts(run: Run, proof: Proof) -> Iterator[str]:
    """Those that hold even if every value is proved."""
    found = (finding.measurement for finding in proof.findings)
    origin = next((item for item in found if item.makes and not item.eager_is_finite), None)
    overflows = origin is not None and origin.overflows
    if run.eager_outputs_hold == "NaN" or (run.eager_outputs_hold and overflows):
        place = f", first in {_place(origin)}" if origin else ""
        yield (
            f"PyTorch itself {'overflows fp16' if overflows else 'makes NaN'} on these inputs"
            f"{place}, and that reaches the outputs. Mend the model or the inputs, and run again."
        )
    for backend in run.unknown_precision:
        yield (
            f"{backend} is less exact than fp32, and its float type is not known, so only gross "
            "faults were looked for. Say what it computes in: precision=fp32, fp16 or bf16."
        )


def notes(run: Run, proof: Proof) -> Iterator[str]:
    found = [finding.measurement for finding in proof.findings if finding.measurement.row]
    if not run.has_delegates and found:
        yield (
            "Nothing was delegated, so only portable kernels were checked. Make sure that the "
            "partitioner supports this model's operators and dtypes."
        )
    if bad := [_place(f.measurement) for f in proof.findings if f.status == "unreliable"]:
        more = f" and {len(bad) - 1} more" * (len(bad) > 1)
        yield (
            f"The tap on {bad[0]}{more} shows another value than the next layers used; "
            "it was checked through them."
        )
    imprecise = [f.measurement for f in proof.findings if f.status == "imprecise"]
    if unset := list(dict.fromkeys(item.unset_buffer for item in imprecise if item.unset_buffer)):
        more = f" The same goes for {len(unset) - 1} more." * (len(unset) > 1)
        yield (
            f"The buffer {unset[0]!r} does not start with its initial value, but no output of "
            f"these calls hangs on that.{more}"
        )
    for finding in (f for f in proof.findings if f.status == "imprecise" and not f.is_culprit):
        if not ((item := finding.measurement).overflows or item.unset_buffer):
            yield (
                f"{_place(item)} loses {_share(item)} to "
                f"{'flushing' if item.scale_by else 'rounding'}, but is not the main source of an "
                "error that the outputs suffer from."
            )
    if saturated := list(
        dict.fromkeys(
            _place(item) for item in imprecise if item.overflows and not item.unset_buffer
        )
    ):
        more = f" and {len(saturated) - 1} more" * (len(saturated) > 1)
        yield f"Values in {saturated[0]}{more} are past fp16's range, but do the outputs no harm."
    if split := [item for item in found if item.coarse == "split"]:
        yield (
            f"{len(split)} observed value(s), the first in {_place(split[0])}, each stand for "
            "several quantized layers. Each layer is right alone, but their rounding adds up and "
            "can hide a small fault in their fusion."
        )
    if near := [(m.row.headroom, _place(m)) for m in found if m.row and m.row.headroom]:
        first, *others = dict.fromkeys(place for _, place in sorted(near))
        more = f" and {len(others) - MOST_LISTED} more" * (len(others) > MOST_LISTED)
        yield (
            f"{first} is near an fp16 overflow: its headroom is a factor of {min(near)[0]:.2f}. "
            "Larger inputs would make Inf."
        ) + f" Also near: {', '.join(others[:MOST_LISTED])}{more}." * bool(others)


def _place(item: Measurement) -> str:
    """With its operator and line, where its module's path is not enough."""
    suspect = item.suspect
    return full_name(suspect) if suspect.operator else suspect.module or item.main or item.name


def _share(item: Measurement) -> str:
    return f"{item.loss:.1%} of its signal" if item.loss < 1 else "all its signal"
