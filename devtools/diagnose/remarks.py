"""What an examination could not judge, and what else it saw."""

import math
from collections.abc import Iterator

from ettap.devtools.diagnose.examination import Examination, headroom
from ettap.devtools.diagnose.measure import Measurement
from ettap.devtools.diagnose.metrics import is_finite
from ettap.passes.nodes import op_name
from ettap.passes.stretches import is_product

_ARITHMETIC = {"add", "sub", "mul", "exp", "pow", "sum", "mean", "avg_pool2d"}


def doubts(examination: Examination) -> Iterator[str]:
    measurements = examination.measurements
    outputs = [output for call in examination.judge.expected for output in call]
    origin = next((m for m in measurements if m.makes and not m.eager_is_finite), None)
    overflow = origin is not None and _is_overflow(origin)
    if any(not is_finite(out) and (overflow or out.isnan().any()) for out in outputs):
        what = "overflows fp16" if overflow else "makes NaN"
        place = f", first in {origin.stretch.place}" if origin else ""
        yield (
            f"PyTorch itself {what} on these inputs{place}, and that reaches the outputs. "
            "That is no fault of lowering; mend the model or the inputs, and run again."
        )
    suspect = next((item for item in measurements if item.status == "suspect"), None)
    if suspect and examination.judge.is_quantized and not examination.problem:
        yield f"{suspect.stretch.place} treats NaN or Inf otherwise than PyTorch does."
    refused = next((item for item in measurements if math.isnan(item.local.sqnr)), None)
    if refused and not examination.at_fault():
        yield f"PyTorch cannot run {refused.stretch.place} on the values that the runtime gave it."


def notes(examination: Examination) -> Iterator[str]:
    if all(item.kind != "delegate" for item in examination.manifest.instructions) and not any(
        examination.author(item)[0] == "backend" for item in examination.measurements
    ):
        yield (
            "Nothing was delegated, so only portable kernels were checked. Make sure that the "
            "partitioner supports this model's operators and dtypes."
        )
    for item in examination.measurements:
        if item.status == "unreliable":
            yield (
                f"The tap on {item.stretch.place} shows another value than the next layers used; "
                "it was checked through them."
            )
    if blurred := [item for item in examination.measurements if item.is_blurred]:
        item = min(blurred, key=lambda item: item.noise_floor)
        where = " in their fusion, though each is right alone" * examination.was_split
        yield (
            f"{len(blurred)} observed value(s) each stand for several quantized layers, whose "
            f"rounding adds up and can hide a small fault{where}. The coarsest is "
            f"{item.stretch.place}, with a noise floor of {item.noise_floor:.0f} dB."
        )
    if near := list(filter(headroom, examination.measurements)):
        item = max(near, key=lambda item: item.peak)
        yield (
            f"{item.stretch.place} is near an fp16 overflow: its headroom is a factor of "
            f"{headroom(item):.2f}. Larger inputs would make Inf."
        )


def _is_overflow(item: Measurement) -> bool:
    """A mask's -inf is put there; an overflow comes out of arithmetic."""
    main = item.stretch.main
    return item.overflows_half and (is_product(main) or op_name(main) in _ARITHMETIC)
