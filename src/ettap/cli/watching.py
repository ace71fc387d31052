"""The commands that run the user's export for its own sake: `record` and `apply`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ettap._cache import account_key
from ettap._files import replacing
from ettap._processes import cause_of_death, line_of
from ettap.cli import options as o
from ettap.cli.commands import command_of
from ettap.cli.saving import Forms
from ettap.cli.terminal import errors_reported
from ettap.errors import EttapError
from ettap.recording.command import WatchedRun, watched_run
from ettap.recording.exchange import WatchRequest
from ettap.recording.format import NOTHING_LOWERED
from ettap.recording.secrets import hidden_in, secrets_in
from ettap.report.fix_file import FixFile

_AGAIN = "Run `ettap fix --save` on this export again."
_BY_A_SIGNAL = 128


def record(
    context: typer.Context,
    out: Annotated[Path, Option("--out", "--output", "-o", help="The recording to write.")] = Path(
        "model.ettap"
    ),
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Run an export command once, and keep all that any question about it needs.

    Exits as the command does, or with 2 if it succeeds and nothing could be recorded.
    """
    with errors_reported(verbose):
        words = _required_command(context, ["record", "-o", os.fspath(out)])
        Forms(force, recording=out)
        request = WatchRequest(key=(account_key(create=True) or b"").hex())
        with watched_run(words, request, puts_files_back=False) as run:
            try:
                with replacing(out) as new:
                    write_recording(run, new)
                said = f"Wrote {out}. Next: {line_of(['ettap', 'diagnose', str(out)])}"
            except EttapError as error:
                if not run.status:
                    raise
                said = f"{failed(run.status)} No recording was written. {error}"
    print(said, file=sys.stderr)
    raise typer.Exit(run.status)


def write_recording(run: WatchedRun, path: Path) -> None:
    for error in filter(None, (summary.error for summary in run.summaries)):
        raise EttapError(error)
    if not (parts := run.recordings):
        raise EttapError(f"{NOTHING_LOWERED} {run.why_unwatched}")
    if len(parts) == 1:
        shutil.move(parts[0], path)
    else:
        from ettap.recording import file

        file.write((each for part in parts for each in file.read(part).lowerings), path, None)


def apply(
    context: typer.Context,
    fix: Annotated[Path, Argument(help="What `ettap fix --save` wrote.")],
    verbose: o.Verbose = False,
) -> None:
    """Run an export command with a saved fix, so that it writes a mended program.

    Exits as the command does, or with 2 if the fix no longer matches the model.
    """
    with errors_reported(verbose):
        stored = FixFile.load(fix)
        words = _required_command(context, ["apply", os.fspath(fix)])
        with watched_run(words, WatchRequest(), puts_files_back=True, fix=fix) as run:
            digests = _mended_programs(run, stored)
            run.keep_its_files()
    if run.status == 0:
        print(_what_was_made(digests, stored), file=sys.stderr)
    raise typer.Exit(run.status)


def _mended_programs(run: WatchedRun, fix: FixFile) -> list[str | None]:
    for refusal in filter(None, (summary.error for summary in run.summaries)):
        raise EttapError(
            f"{refusal} The command was stopped, and its files are as before. {_AGAIN}"
        )
    made = [digest for summary in run.summaries for digest in summary.mended]
    if run.status == 0 and (fix.methods or fix.mixes) and not made:
        raise EttapError(
            f"The fix is for lowering {fix.lowering}, and the command made no such program. Its "
            f"files are as before. {_AGAIN}"
        )
    if run.status == 0 and None in made:
        raise EttapError(
            "The mended lowering failed, and the command went on without it. Its files are as "
            f"before. {_AGAIN}"
        )
    return made


def _what_was_made(digests: list[str | None], fix: FixFile) -> str:
    if not (parts := " and ".join([*fix.methods, *["the quantization"] * bool(fix.mixes)])):
        return "Nothing to mend."
    if fix.verified and set(digests) == {fix.program}:
        return f"Mended {parts}. The program is the one that `ettap fix` verified."
    why = (
        "it is not the one that was checked, so the weights, the settings or the fix have changed"
        if fix.program
        else "the fix does not name a program that was checked"
    )
    return f"Applied the fix to {parts}, but the program is NOT VERIFIED: {why}. {_AGAIN}"


def _required_command(context: typer.Context, own: list[str]) -> list[str]:
    if not (words := command_of(context)):
        raise EttapError(f"Give the export command: {line_of(['ettap', *own])} -- COMMAND")
    return words


def failed(status: int) -> str:
    signal = (
        cause_of_death(_BY_A_SIGNAL - status) if _BY_A_SIGNAL < status < 2 * _BY_A_SIGNAL else None
    )
    return f"The command failed with exit code {status}{f' ({signal})' if signal else ''}."


def without_secrets(words: list[str]) -> list[str]:
    return [hidden_in(word, secrets_in(words, {})) for word in words]
