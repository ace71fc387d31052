"""The commands of the device route: lowering and running on different machines."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import ettap
from ettap._files import write_text, writing
from ettap.cli import options as o
from ettap.cli.commands import given_model
from ettap.cli.saving import refuse_to_replace
from ettap.cli.terminal import errors_reported, working
from ettap.errors import EttapError
from ettap.targets import build_runner as building


def lower(
    context: Context,
    etrecord: Annotated[Path, Option(help="The record to write.")],
    model: o.Model = None,
    pte: Annotated[Path | None, Option(help="The program to write, for `ettap run`.")] = None,
    app: Annotated[
        Path | None,
        Option(help="A .pte for an app: it holds its inputs, and its output is the run's file."),
    ] = None,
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
    tap_budget: o.TapBudget = None,
    force: o.Force = False,
    cache: o.Cache = None,
    verbose: o.Verbose = False,
) -> None:
    """Write a tapped program and its record, to be run on another machine."""
    with errors_reported(verbose):
        if not (written := [path for path in (pte, app) if path]):
            raise EttapError("Give --pte for a runner, or --app for an app.")
        refuse_to_replace(force, *written, etrecord)
        given = given_model(context)
    with working(verbose) as progress:
        from ettap.api import lower

        lower(**given.case(context), progress=progress)
    step = f"have the app run {app} and save its output, for ettap analyze" if app else "ettap run"
    print(f"Wrote {', '.join(map(str, written))} and {etrecord}. Next: {step}.")


def run(
    pte: Annotated[Path, Argument(help="A tapped program.")],
    etrecord: Annotated[Path, Option(help="Its record, which has the inputs.")],
    etdump: o.Etdump = None,
    debug_buffer: o.DebugBuffer = None,
    outputs: o.RunFile = None,
    data: Annotated[
        o.Files, Option(help="Its .ptd, unless that has the same name. Repeatable.")
    ] = None,
    runner: o.Runner = None,
    device: o.Device = None,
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
            data=data or None,
            runner=runner,
            device=device,
            timeout=timeout,
        )
    print(f"Wrote {' and '.join(map(str, written))}. Next: ettap analyze.")


def build_runner(
    out: Annotated[
        Path | None,
        Option("--out", "--output", "-o", help="The program to write. ettap_runner by default."),
    ] = None,
    sources: Annotated[
        Path | None,
        Option(help="In its place, write the source and a CMake file for a phone to this folder."),
    ] = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Build ettap's C++ runner against the installed executorch."""
    with errors_reported(verbose):
        if out and sources:
            raise EttapError("--sources builds no program, so --out names none. Give one of them.")
        if sources is None:
            out = out or Path("ettap_runner")
            refuse_to_replace(force, out)
            building.build_runner(out)
            print(f"Wrote {out}. Next: give it to ettap as --runner.")
            return
        with writing(sources):
            sources.mkdir(parents=True, exist_ok=True)
        refuse_to_replace(force, *(sources / file.name for file in building.SOURCES))
        for file in building.SOURCES:
            write_text(sources / file.name, file.read_text("utf-8"))
    print(f"Wrote {sources}. Its CMakeLists.txt says how to build for Android or iOS.")


def require_one_run(etdump: Path | None, debug_buffer: Path | None, outputs: Path | None) -> None:
    if (bool(etdump), bool(debug_buffer)) != (not outputs, not outputs):
        raise EttapError("Give --etdump together with --debug-buffer, or else --outputs.")
