"""The commands of the device route: lowering and running on different machines."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import ettap
from ettap.devtools.cli import options as o
from ettap.devtools.cli.commands import given_model
from ettap.devtools.cli.saving import refuse_to_replace
from ettap.devtools.cli.terminal import errors_reported, working
from ettap.errors import EttapError


def lower(
    context: Context,
    pte: Annotated[Path, Option(help="The program to write.")],
    etrecord: Annotated[Path, Option(help="The record to write.")],
    model: o.Model = None,
    backend: o.BackendName = None,
    chip: o.Chip = None,
    inputs: o.Inputs = None,
    method: o.Method = None,
    lowering: o.Lowering = None,
    prompt: o.Prompt = None,
    tokenizer: o.Tokenizer = None,
    new_tokens: o.NewTokens = None,
    quantize: o.Quantize = None,
    calibration: o.Calibration = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Write a tapped program and its record, to be run on another machine."""
    with errors_reported(verbose):
        refuse_to_replace(force, pte, etrecord)
        given = given_model(context)
    with working(verbose) as progress:
        from ettap.devtools.api import lower

        lower(**given.case(context), progress=progress)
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
