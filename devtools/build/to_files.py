"""`ettap lower`: the first half of the device route, for a model that has no lowering script."""

import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Unpack

from ettap._files import replacing
from ettap.devtools.build.builder import Builder
from ettap.devtools.build.job import Options, opened_job
from ettap.devtools.build.model import Model
from ettap.devtools.record.etrecord import save_etrecord
from ettap.devtools.record.inputs import Inputs
from ettap.devtools.record.pte import written_data
from ettap.errors import EttapError, EttapWarning


def lower_to_files(
    model: Model,
    inputs: Inputs | None,
    *,
    pte: Path,
    etrecord: Path,
    force: bool,
    **options: Unpack[Options],
) -> None:
    """Write the model's tapped .pte, its record, and beside the .pte its .ptd if it has one."""
    with opened_job(model, inputs, options, runs=False) as job:
        name, method = job.only_method("ettap lower")
        if method.given.made_up:
            raise EttapError("The record needs the inputs that the device will run. Give --inputs.")
        job.progress("Lowering with taps")
        program = Builder(job).tapped(job.taps)[name].program
    with tempfile.TemporaryDirectory(prefix="ettap-") as folder:
        if data := written_data(program, Path(folder)):
            beside = pte.with_suffix(".ptd")
            if beside.exists() and not force:
                raise EttapError(f"{str(beside)!r} exists. Choose another name, or pass --force.")
            with replacing(beside) as scratch:
                shutil.copyfile(data, scratch)
    # The stock Inspector's limits do not bind `ettap analyze`.
    with replacing(pte) as scratch, warnings.catch_warnings(action="ignore", category=EttapWarning):
        with scratch.open("wb") as file:
            program.write_to_file(file)
        save_etrecord(program, etrecord, list(map(tuple, method.subject.calls)), method=name)
