"""The commands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

import ettap
from ettap.devtools.cli.terminal import EXIT_CODES, finish, show_report, stdout, working
from ettap.errors import EttapError

app = typer.Typer(
    help="The numerical debugger for ExecuTorch. Exit codes: 0 healthy, 1 faulty, "
    "2 bad input or usage, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Files = list[Path] | None
Model = Annotated[
    str, Argument(help="A .pt2, or package.module:factory that returns (model, inputs).")
]
BackendName = Annotated[
    str, Option(help="xnnpack, qnn, openvino, coreml, vulkan, or one you added.")
]
Inputs = Annotated[
    Files,
    Option(
        help="A .pt, .npy, .npz, .safetensors or raw .bin file. Repeat it for more inputs or calls."
    ),
]
Quantize = Annotated[str | None, Option(help="Quantize first: int8, dynamic_int8 or 8da4w.")]
Calibration = Annotated[Files, Option(help="Inputs that calibrate --quantize, as for --inputs.")]
Reference = Annotated[
    str | None, Option(help="The float model of a quantized one: a .pt2 or a factory.")
]
Runner = Annotated[
    str | None, Option(help="A command that runs {pte} on {inputs}, and writes {output}-N.bin.")
]
Timeout = Annotated[float | None, Option(help="The most seconds that one run may take.")]
Etdump = Annotated[Path | None, Option(help="The run's ETDump.")]
DebugBuffer = Annotated[Path | None, Option(help="The run's debug buffer.")]
RunFile = Annotated[
    Path | None, Option(help="In place of those two: the file with its outputs and taps.")
]
Json = Annotated[Path | None, Option("--json", help="Also write the report to this file.")]
Atol = Annotated[float | None, Option(help="Absolute tolerance that the outputs must meet.")]
Rtol = Annotated[float | None, Option(help="Relative tolerance that the outputs must meet.")]
AllRows = Annotated[bool, Option("--all-rows", help="Print every observed value.")]
Force = Annotated[bool, Option("--force", help="Replace files that exist.")]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Show upstream's warnings, and tracebacks.")
]


def _version(wanted: bool) -> None:
    if wanted:
        print(f"ettap {ettap.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def diagnose(
    model: Model,
    backend: BackendName = "xnnpack",
    inputs: Inputs = None,
    quantize: Quantize = None,
    calibration: Calibration = None,
    reference: Reference = None,
    check_fidelity: Annotated[bool, Option(help="Also build without taps, and compare.")] = True,
    atol: Atol = None,
    rtol: Rtol = None,
    runner: Runner = None,
    timeout: Timeout = None,
    repeat: Annotated[int, Option(help="How often each program is run.")] = 2,
    shipped: Annotated[
        Path | None, Option(help="Your own untapped .pte, to be judged too.")
    ] = None,
    device_outputs: Annotated[
        Files, Option(help="What a device gave for these inputs. Repeatable.")
    ] = None,
    json: Json = None,
    all_rows: AllRows = False,
    verbose: Verbose = False,
) -> None:
    """Lower a model with taps, run it, and name the layer at fault."""
    with working(verbose, json) as progress:
        from ettap.devtools.cli.loading import load_calls, load_model, load_outputs

        loaded, own_inputs = load_model(model)
        report = ettap.diagnose(
            loaded,
            load_calls(inputs, loaded) if inputs else own_inputs,
            backend=backend,
            quantize=quantize,
            calibration=load_calls(calibration, loaded) if calibration else None,
            reference=load_model(reference)[0] if reference else None,
            check_fidelity=check_fidelity,
            atol=atol,
            rtol=rtol,
            runner=runner,
            timeout=timeout,
            repeat=repeat,
            shipped=shipped,
            device_outputs=load_outputs(device_outputs) if device_outputs else None,
            progress=progress,
        )
        if json:
            report.to_json(json)
    finish(report, all_rows)


@app.command()
def lower(
    model: Model,
    pte: Annotated[Path, Option(help="The program to write.")],
    etrecord: Annotated[Path, Option(help="The record to write.")],
    backend: BackendName = "xnnpack",
    inputs: Inputs = None,
    quantize: Quantize = None,
    calibration: Calibration = None,
    force: Force = False,
    verbose: Verbose = False,
) -> None:
    """Write a tapped program and its record, to be run on another machine."""
    with working(verbose) as progress:
        _refuse_to_replace(force, pte, etrecord)
        from ettap.devtools.cli.loading import load_calls, load_model
        from ettap.devtools.diagnose.lower import lower_to_files

        loaded, own_inputs = load_model(model)
        lower_to_files(
            loaded,
            load_calls(inputs, loaded) if inputs else own_inputs,
            backend=backend,
            quantize=quantize,
            calibration=load_calls(calibration, loaded) if calibration else None,
            pte=pte,
            etrecord=etrecord,
            progress=progress,
        )
    print(f"Wrote {pte} and {etrecord}. Next: ettap run.")


@app.command()
def run(
    pte: Annotated[Path, Argument(help="A tapped program.")],
    etrecord: Annotated[Path, Option(help="Its record, which has the inputs.")],
    etdump: Etdump = None,
    debug_buffer: DebugBuffer = None,
    outputs: RunFile = None,
    runner: Runner = None,
    timeout: Timeout = None,
    force: Force = False,
    verbose: Verbose = False,
) -> None:
    """Run a tapped program on its record's inputs, here or through a runner."""
    with working(verbose) as progress:
        _require_one_run(etdump, debug_buffer, outputs)
        written = [path for path in (etdump, debug_buffer, outputs) if path]
        _refuse_to_replace(force, *written)
        progress("Running")
        ettap.run(
            pte,
            etrecord=etrecord,
            etdump=etdump,
            debug_buffer=debug_buffer,
            save_outputs=outputs,
            runner=runner,
            timeout=timeout,
        )
    print(f"Wrote {' and '.join(map(str, written))}. Next: ettap analyze.")


@app.command()
def analyze(
    etrecord: Annotated[Path, Argument(help="What ettap.save_etrecord or ettap lower wrote.")],
    etdump: Etdump = None,
    debug_buffer: DebugBuffer = None,
    outputs: RunFile = None,
    reference: Reference = None,
    atol: Atol = None,
    rtol: Rtol = None,
    json: Json = None,
    all_rows: AllRows = False,
    verbose: Verbose = False,
) -> None:
    """Name the layer at fault in a run that was made elsewhere."""
    with working(verbose, json) as progress:
        _require_one_run(etdump, debug_buffer, outputs)
        from ettap.devtools.cli.loading import load_model

        progress("Comparing each layer with PyTorch")
        report = ettap.analyze(
            etrecord,
            etdump=etdump,
            debug_buffer=debug_buffer,
            outputs=outputs,
            reference=load_model(reference)[0] if reference else None,
            atol=atol,
            rtol=rtol,
        )
        if json:
            report.to_json(json)
    finish(report, all_rows)


@app.command()
def check_backend(
    name: Annotated[
        str | None, Argument(help="A backend's name, or package.module:BACKEND.")
    ] = None,
    backend: Annotated[str | None, Option(help="The same, as an option.")] = None,
    runner: Runner = None,
    verbose: Verbose = False,
) -> None:
    """Check that a backend can be tapped truthfully. Exit 1 if not, 3 if some checks cannot run."""
    with working(verbose) as progress:
        from ettap.devtools.cli.loading import is_reference_to_code, load_attribute
        from ettap.devtools.conformance import checks

        chosen = name or backend or "xnnpack"
        found = load_attribute(chosen) if is_reference_to_code(chosen) else chosen
        results = checks.check_backend(found, runner=runner, progress=progress)
    for result in results:
        colour = {"passed": "green", "failed": "red", "skipped": "yellow"}[result.status]
        detail = f": {result.detail}" if result.detail else ""
        line = Text.assemble((f"{result.status:8}", colour), checks.CHECKS[result.name], detail)
        stdout().print(line, soft_wrap=True)
    statuses = {result.status for result in results}
    verdict = (
        "faulty" if "failed" in statuses else "inconclusive" if "skipped" in statuses else "healthy"
    )
    raise typer.Exit(EXIT_CODES[verdict])


@app.command()
def doctor(verbose: Verbose = False) -> None:
    """Try each backend on this machine, and give the next step for those that do not work."""
    with working(verbose) as progress:
        from importlib.metadata import version

        from ettap.backends import known_backends
        from ettap.devtools.conformance.doctor import examine_backend

        table = Table("backend", "lowers", "runs", "next step", box=None, pad_edge=False)
        for backend in known_backends():
            progress(f"Trying {backend.title}")
            health = examine_backend(backend)
            answers = ("yes" if works else "no" for works in (health.lowers, health.runs))
            table.add_row(*map(Text, (health.backend, *answers, health.next_step)))
    print(
        ", ".join(f"{name} {version(name)}" for name in ("ettap", "executorch", "torch", "torchao"))
    )
    stdout().print(table)


@app.command()
def demo(verbose: Verbose = False) -> None:
    """Find a real fault of XNNPACK in a small model. Nothing is downloaded."""
    with working(verbose) as progress:
        from ettap.devtools import demo as story

        report = ettap.diagnose(*story.build(), progress=progress)
    stdout().print(Text(story.introduction(report)), end="\n\n")
    show_report(report, all_rows=True)


def _require_one_run(etdump: Path | None, debug_buffer: Path | None, outputs: Path | None) -> None:
    if (bool(etdump), bool(debug_buffer)) != (not outputs, not outputs):
        raise EttapError("Give --etdump together with --debug-buffer, or else --outputs.")


def _refuse_to_replace(force: bool, *paths: Path) -> None:
    for path in paths:
        if path.exists() and not force:
            raise EttapError(f"{str(path)!r} exists. Choose another name, or pass --force.")
