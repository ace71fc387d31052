"""Programs as files: the first half of the device route, and a mended model."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from ettap._files import StrPath, replacing, scratch
from ettap._upstream import copy_without_weights
from ettap.errors import EttapError
from ettap.etrecord.etrecord import write_record
from ettap.etrecord.facts import LoweredProgram, facts_of
from ettap.etrecord.manifest import Record
from ettap.etrecord.pte import written_data
from ettap.jobs.builder import Builder
from ettap.jobs.job import Job
from ettap.targets.for_an_app import make_for_an_app


def lower_to_files(
    job: Job, etrecord: StrPath, pte: StrPath | None, app: StrPath | None, *, force: bool
) -> None:
    """Write the model's record, and its tapped .pte for a runner, for an app, or both."""
    name, method = job.only_method("ettap lower")
    if method.given.made_up:
        raise EttapError("The record needs the inputs that the device will run. Give --inputs.")
    job.progress("Lowering with taps")
    build, calls = Builder(job).tapped(job.taps), method.subject.calls
    with contextlib.ExitStack() as stack:
        if pte:
            stack.enter_context(_written(build.program, Path(pte), force))
        if app:
            new = stack.enter_context(_written(build.program, Path(app), force))
            make_for_an_app(new, build.record, calls)
        record = Record(
            build.tapped.record.manifest, copy_without_weights(build.record.reference), calls
        )
        with replacing(etrecord) as new:
            write_record(record, facts_of(build.program, name).delegate_map, new)


def write_program(program: LoweredProgram, pte: Path, *, force: bool) -> None:
    with _written(program, pte, force):
        pass


@contextlib.contextmanager
def _written(program: LoweredProgram, pte: Path, force: bool) -> Iterator[Path]:
    """The .pte, if the block succeeds; and beside it its .ptd, if it has one."""
    with scratch() as folder:
        if data := written_data(program, folder):
            beside = pte.with_suffix(".ptd")
            if beside.exists() and not force:
                raise EttapError(f"{str(beside)!r} exists. Choose another name, or pass --force.")
            with replacing(beside) as new:
                shutil.copyfile(data, new)
    with replacing(pte) as new:
        with new.open("wb") as file:
            program.write_to_file(file)
        yield new
