"""The commands of the device route: lowering and running on different machines."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ettap
from ettap.devtools.cli import options as o
from ettap.devtools.cli.saving import refuse_to_replace
from ettap.devtools.cli.terminal import working
from ettap.errors import EttapError


def lower(
    model: o.Model,
    pte: Annotated[Path, Option(help="The program to write.")],
    etrecord: Annotated[Path, Option(help="The record to write.")],
    backend: o.BackendName = None,
    inputs: o.Inputs = None,
    method: o.Method = None,
    quantize: o.Quantize = None,
    calibration: o.Calibration = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Write a tapped program and its record, to be run on another machine."""
    with working(verbose) as progress:
        refuse_to_replace(force, pte, etrecord)
        from ettap.devtools.build.to_files import lower_to_files
        from ettap.devtools.cli.loading import load_case

        case = load_case(
            model,
            inputs,
            backend=backend,
            method=method,
            quantize=quantize,
            calibration=calibration or None,
            progress=progress,
        )
        lower_to_files(pte=pte, etrecord=etrecord, force=force, **case)
    print(f"Wrote {pte} and {etrecord}. Next: ettap run.")


def run(
    pte: Annotated[Path, Argument(help="A tapped program.")],
    etrecord: Annotated[Path, Option(help="Its record, which has the inputs.")],
    etdump: o.Etdump = None,
    debug_buffer: o.DebugBuffer = None,
    outputs: o.RunFile = None,
    data: Annotated[Path | None, Option(help="Its .ptd, unless that has the same name.")] = None,
    runner: o.Runner = None,
    timeout: o.Timeout = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Run a tapped program on its record's inputs, here or through a runner."""
    with working(verbose) as progress:
        require_one_run(etdump, debug_buffer, outputs)
        written = [path for path in (etdump, debug_buffer, outputs) if path]
        refuse_to_replace(force, *written)
        progress("Running")
        ettap.run(
            pte,
            etrecord=etrecord,
            etdump=etdump,
            debug_buffer=debug_buffer,
            save_outputs=outputs,
            data=data,
            runner=runner,
            timeout=timeout,
        )
    print(f"Wrote {' and '.join(map(str, written))}. Next: ettap analyze.")


def require_one_run(etdump: Path | None, debug_buffer: Path | None, outputs: Path | None) -> None:
    if (bool(etdump), bool(debug_buffer)) != (not outputs, not outputs):
        raise EttapError("Give --etdump together with --debug-buffer, or else --outputs.")
