"""`ettap lower`: the first half of the device route, for a model that has no lowering script."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ettap._files import replacing
from ettap.backends import backend_named
from ettap.devtools.diagnose.bench import Bench, Lowering
from ettap.devtools.diagnose.quantize import quantized, recipe_named
from ettap.devtools.diagnose.subject import Model, prepare_subject
from ettap.devtools.record.etrecord import save_etrecord
from ettap.devtools.record.inputs import Inputs
from ettap.devtools.run.session import Target
from ettap.errors import EttapError, EttapWarning


def lower_to_files(
    model: Model,
    inputs: Inputs | None,
    *,
    backend: str,
    quantize: str | None,
    calibration: Sequence[Any] | None,
    pte: Path,
    etrecord: Path,
    progress: Callable[[str], None],
) -> None:
    """Write the model's .pte with default taps, and its record."""
    known = backend_named(backend)
    known.set_up()
    if known.partitioner is None:
        raise EttapError(f"{known.title} has no default partitioner. Lower it in a script.")
    with torch.no_grad():
        subject = prepare_subject(model, inputs)
        if subject.made_up:
            raise EttapError("The record needs the inputs that the device will run. Give --inputs.")
        if quantize:
            subject = quantized(subject, recipe_named(quantize, known), known, calibration)
        progress("Lowering with taps")
        lowering = Lowering(known, [known.partitioner(subject.is_quantized)])
        program = Bench(subject, lowering, Target(), None, progress).tapped(None).program
    # The stock Inspector's limits do not bind `ettap analyze`.
    with replacing(pte) as scratch, warnings.catch_warnings(action="ignore", category=EttapWarning):
        scratch.write_bytes(program.buffer)
        save_etrecord(program, etrecord, list(map(tuple, subject.calls)))
