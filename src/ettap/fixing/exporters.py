"""A fix in the terms of ExecuTorch's own exporters: a flag, or a line of a recipe."""

import re
from collections.abc import Iterator, Sequence

from ettap.calls.blind_spots import of_the_calibration
from ettap.eager.interpreter import Interpreter
from ettap.jobs.job import Job, Method
from ettap.lowering.recorded import EXPORT_LLM, QUALCOMM_LLAMA
from ettap.report.blocks import most_harmful
from ettap.report.fix import Fix
from ettap.report.report import Report

_COMPRESSION = {
    "per_block": "In export_llm, that is backend.coreml.quantize=b4w.",
    "none": "In export_llm, that is to leave out backend.coreml.quantize.",
}
_MORE_BITS = {
    "qnn": "quantization.pt2e_quantize=qnn_16a16w",
    "coreml": "quantization.pt2e_quantize=coreml_8a_c8w",
    "xnnpack": "quantization.qmode=int8, or a smaller quantization.group_size",
}
_CALIBRATE = (
    "export_llm has calibrated on one dummy token. It takes real text only if it is given all of "
    "quantization.calibration_data, quantization.calibration_seq_length and base.tokenizer_path. "
    "Try that first."
)
_NO_FLAG = "has no flag for exactly this: run it under `ettap apply`."
_LEFT_OF_THE_LIMIT = 0.5
"""What a suggestion aims at, since it is not checked."""


def in_the_exporters_terms(job: Job, fix: Fix) -> Iterator[str]:
    """Only what is the very change that was verified is said without a reservation."""
    exporter, backend = job.recorded.exporter, job.lowering.backend.name
    changes = {own.change for own in fix._file.methods.values()}
    loses = any(culprit.kind == "quantization" for culprit in fix.before.culprits)
    if fix.recipe.per_channel and (switch := job.lowering.backend.per_channel_switch):
        yield f"In {job.lowering.backend.title}'s own quantizer, per-channel weights are {switch}."
    if exporter == EXPORT_LLM:
        said = {_COMPRESSION.get(c.compression or "") for c in changes if c.is_only_compression}
        if len(changes) == 1 and (flag := next(iter(said), None)):
            yield flag
        elif changes or fix._file.mixes:
            yield f"export_llm {_NO_FLAG}"
        if loses and any(map(_is_calibrated_on_a_dummy, job.methods.values())):
            yield _CALIBRATE
        elif loses and backend in _MORE_BITS and not any(c.compression for c in changes):
            yield f"For more bits in every layer, try {_MORE_BITS[backend]}. That was not checked."
    elif exporter == QUALCOMM_LLAMA:
        if changes:
            yield f"Qualcomm's llama.py {_NO_FLAG}"
        if loses and (modules := _with_coarse_weights(fix.before)):
            yield (
                "Try this line at the end of the model's recipe in static_llm_quant_recipe.py, and "
                "export again. It was not checked: llama.py takes its scales from another graph, "
                "so ettap cannot quantize the model again."
            )
            yield f"    {recipe_line(modules)}"


def _is_calibrated_on_a_dummy(method: Method) -> bool:
    return any(of_the_calibration(method, Interpreter(method.subject.exported)))


def _with_coarse_weights(report: Report) -> list[str]:
    """The fewest layers that make up as much of the loss as has to go."""
    found, share = report.language, 1.0
    if found and found.max_kl is not None and found.kl > 0:
        share = 1 - _LEFT_OF_THE_LIMIT * found.max_kl / found.kl
    weighted = [loss for loss in report.quantization if {"conv2d", "linear"}.intersection(loss.ops)]
    return list(dict.fromkeys(loss.module for loss in most_harmful(weighted, share)))


def recipe_line(modules: Sequence[str]) -> str:
    """The recipe sees `attention.forward.__self__.wq_conv` for `attention.wq_conv`."""
    patterns = (r"\.(forward\.__self__\.)?".join(map(re.escape, m.rsplit(".", 1))) for m in modules)
    listed = ", ".join(repr(f"{pattern}$") for pattern in patterns)
    return (
        f".add_regex({{{listed}}}, QuantDtype.use_16a8w, False, act_observer=MinMaxObserver, "
        "granularity=QuantGranularity.PER_CHANNEL)"
    )
