"""The commands of the device route: runners, the emulator, and lowering and running apart."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

import ettap
from ettap._files import write_text, writing
from ettap.cli import options as o
from ettap.cli.ending import BAD_INPUT
from ettap.cli.given import given_model
from ettap.cli.saving import refuse_to_replace
from ettap.cli.terminal import errors_reported, working
from ettap.errors import EttapError
from ettap.targets.build_runner import SOURCES, compile_runner


@o.with_flags()
def lower(
    context: Context,
    etrecord: Annotated[Path, Option(help="The record to write.")],
    model: o.Model = None,
    pte: Annotated[Path | None, Option(help="The program to write, for `ettap run`.")] = None,
    app: Annotated[
        Path | None,
        Option(help="A .pte for an app: it holds its inputs, and its output is the run's file."),
    ] = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
    **flags: Any,
) -> None:
    """Write a tapped program and its record, to be run on another machine."""
    with errors_reported(verbose):
        if not (written := [path for path in (pte, app) if path]):
            raise EttapError("Give --pte for a runner, or --app for an app.")
        refuse_to_replace(force, *written, etrecord)
        given = given_model(context, model, flags)
    with working(verbose) as progress:
        from ettap.api import lower

        lower(
            **given.arguments(), etrecord=etrecord, pte=pte, app=app, force=force, progress=progress
        )
    step = f"have the app run {app} and save its output, for ettap analyze" if app else "ettap run"
    print(f"Wrote {', '.join(map(str, written))} and {etrecord}. Next: {step}.")


@o.with_flags("etdump", "debug_buffer", "outputs", "runner", "device", "timeout")
def run(
    pte: Annotated[Path, Argument(help="A tapped program.")],
    etrecord: Annotated[Path, Option(help="Its record, which has the inputs.")],
    data: Annotated[
        list[Path] | None,
        Option(metavar="<path>", help="Its .ptd, unless that has the same name. Repeatable."),
    ] = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
    **flags: Any,
) -> None:
    """Run a tapped program on its record's inputs, here or through a runner."""
    with working(verbose) as progress:
        refuse_to_replace(force, *(written := require_one_run(flags)))
        progress("Running")
        flags["save_outputs"] = flags.pop("outputs")
        ettap.run(pte, etrecord=etrecord, data=data or None, **flags)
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
            compile_runner(out)
            print(f"Wrote {out}. Next: give it to ettap as --runner.")
            return
        with writing(sources):
            sources.mkdir(parents=True, exist_ok=True)
        refuse_to_replace(force, *(sources / file.name for file in SOURCES))
        for file in SOURCES:
            write_text(sources / file.name, file.read_text("utf-8"))
    print(f"Wrote {sources}. Its CMakeLists.txt says how to build for Android or iOS.")


def setup(
    what: Annotated[str, Argument(help="arm: the emulator of Arm's cores, for --device.")],
    force: Annotated[bool, Option("--force", help="Install it anew.")] = False,
    verbose: o.Verbose = False,
) -> None:
    """Install the emulator of Arm's cores, and test it. It downloads, and needs no root."""
    with working(verbose):
        if what.lower() != "arm":
            raise EttapError(f"There is only `ettap setup arm`; got {what!r}.")
        from ettap.arm_setup.install import Installation
        from ettap.targets.emulator import CORES, QEMU, EmulatedCore, emulator_folder

        folder = emulator_folder()
        plan = Installation.planned() if force or not (folder / QEMU).exists() else None
    print(plan or f"It is installed in {folder}.", flush=True)
    with working(verbose) as progress:
        if plan:
            plan.make(progress)
        progress("Testing each core")
        refusals = {core: EmulatedCore(core, folder).refusal() for core in CORES}
    for core, refusal in refusals.items():
        print(f"{core}: {refusal or 'it gives the known answers.'}")
    if any(refusals.values()):
        raise Exit(BAD_INPUT)
    print("Next: ettap diagnose MODEL --device arm.")


def require_one_run(flags: dict[str, Any]) -> list[Path]:
    """Its files."""
    etdump, debug_buffer, outputs = map(flags.get, ("etdump", "debug_buffer", "outputs"))
    if (bool(etdump), bool(debug_buffer)) != (not outputs, not outputs):
        raise EttapError("Give --etdump together with --debug-buffer, or else --outputs.")
    return list(filter(None, (etdump, debug_buffer, outputs)))
