"""The model of a command line: its name, or the recording of the command that follows `--`."""

import contextlib
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import typer

from ettap._cache import UserCache, account_key
from ettap._cpython import import_for_good
from ettap._files import existing, scratch
from ettap._logs import output_hidden
from ettap._processes import cores, line_of
from ettap.cli.commands import command_of
from ettap.cli.watching import failed, without_secrets, write_recording
from ettap.errors import EttapError
from ettap.options import OPTIONS, Request, refuse_unused
from ettap.recording.command import watched_run
from ettap.recording.exchange import HAS_ROOM, IMPORTS, WatchRequest, numbered
from ettap.recording.format import SUFFIX, is_recording
from ettap.workers.pool import LOWERING, warm_up

_NOT_PASSED_ON = ("overlay", "check_fidelity")


@dataclass(frozen=True)
class GivenModel:
    """A model and its flags, ready to be passed to a function."""

    model: str
    flags: Mapping[str, Any]
    """As they were typed."""
    in_their_place: Mapping[str, Any]
    """What the function gets for some of them."""
    words: list[str]
    """What names the model in a further command."""
    status: int = 0
    """Not 0 if the command failed after it had run its program."""

    def arguments(self) -> dict[str, Any]:
        """A command's flags are the arguments of its function, name for name."""
        import_for_good("ettap.api")
        from ettap.cli.loading import load_case

        flags = {"inputs": None, **self.flags, **self.in_their_place}
        flags.pop("dask", None)
        case = load_case(self.model, **flags)
        case.pop("progress", None)
        return case

    def check(self, is_faulty: bool) -> None:
        """A command may fail in its own check of the program. Then a fault explains that."""
        if self.status and not is_faulty:
            raise EttapError(f"{failed(self.status)} No fault of its program explains that.")

    def in_advice(self, advice: str) -> str:
        """For the terminal: each command in it gets this model, and the flags that it takes."""

        def filled(found: re.Match[str]) -> str:
            flags = []
            for name, value in self.flags.items():
                if (
                    value is None
                    or name in _NOT_PASSED_ON
                    or found[1] not in OPTIONS[name].commands
                ):
                    continue
                flag, values = name.replace("_", "-"), value if isinstance(value, list) else [value]
                for each in values:
                    is_switch = isinstance(each, bool)
                    flags += (
                        [f"--{'no-' * (not each)}{flag}"] if is_switch else [f"--{flag}", str(each)]
                    )
            is_command = self.words[0] == "--"
            words = [*flags, *self.words] if is_command else [*self.words, *flags]
            return line_of(["ettap", found[1], *words])

        return re.sub(r"ettap (\w+) MODEL", filled, advice)


def given_model(context: typer.Context, model: str | None, flags: dict[str, Any]) -> GivenModel:
    """Runs the command, if there is one. Only under `diagnose` may that replace its files."""
    words, name = command_of(context), str(context.command.name)
    flags = {flag: None if value in ((), []) else value for flag, value in flags.items()}
    if bool(words) == (model is not None):
        raise EttapError(
            "Give either a model or a command: `model.ettap`, `model.pt2`, "
            "`package.module:factory`, or `-- python export.py`. ettap's own options go before "
            "`--`."
        )
    if model is not None:
        if is_recording(model):
            _warm_up_the_runtime(name, flags)  # It then imports while this process does.
        elif cores() > 1 and name in ("diagnose", "fix", "repro", "ablate"):
            warm_up(LOWERING)
        return GivenModel(model, flags, {}, [model])
    asked = {"executor" if flag == "dask" else flag: value for flag, value in flags.items()}
    refuse_unused(Request(name, asked, "capture"))
    for path in (*(flags.get("inputs") or ()), *(flags.get("samples") or ())):
        if not os.path.isdir(path):
            existing(path, "inputs file")
    folder = context.with_resource(scratch())
    shipped = {"shipped": _copied(flags["shipped"], folder)} if flags.get("shipped") else {}
    cache = UserCache.of_this_account() if flags.get("cache") is not False else None
    status = _record(words, name, flags, path := folder / f"model{SUFFIX}", is_kept=bool(cache))
    with contextlib.suppress(EttapError, OSError):
        if cache and path.stat().st_size <= cache.limit:
            file = f"recordings/{secrets.token_hex(4)}{SUFFIX}"
            path = cache.keep(file, lambda new: shutil.move(path, new))
            print(f"The recording is kept as {line_of([str(path)])}.\n", file=sys.stderr)
            named = [str(path), *["--trust"] * (account_key(create=False) is None)]
            return GivenModel(str(path), flags, {**shipped, "trust": True}, named, status)
    others = {**shipped, "trust": True, "cache": False}
    return GivenModel(str(path), flags, others, ["--", *without_secrets(words)], status)


def _record(
    words: list[str], name: str, flags: Mapping[str, Any], path: Path, *, is_kept: bool
) -> int:
    """Returns the command's exit code, unless a failed lowering explains that."""
    budget, key = flags.get("tap_budget"), is_kept and account_key(create=True)
    request = WatchRequest(
        has_taps=name != "ablate",
        tap_budget=budget and int(budget * 2**20),
        lowering=flags.get("lowering"),
        method=flags.get("method"),
        key=key.hex() if key else "",
    )
    steps: list[Callable[[], object]] = [
        partial(import_for_good, "ettap.api"),
        partial(_warm_up_the_runtime, name, flags),
    ]
    done = set[Path]()

    def get_ready(shared: Path) -> None:
        """While the command runs, this process imports what the question will need.

        That takes nearly 1 GiB, which the export of a large model is left to itself.
        """
        lists = [
            each / IMPORTS for each in numbered(shared, "process") if (each / HAS_ROOM).exists()
        ]
        for new in (each for each in lists if each not in done and each.exists()):
            done.add(new)
            steps.extend(partial(import_for_good, each) for each in json.loads(new.read_text()))
        if lists and steps:
            with output_hidden(), contextlib.suppress(Exception):
                steps.pop(0)()

    is_writing = name == "diagnose"
    with watched_run(words, request, puts_files_back=not is_writing, meanwhile=get_ready) as run:
        print(file=sys.stderr)
        summaries = [each for each in run.summaries if each.is_finished]
        is_explained = run.has_crashed or any(each.has_failed_last for each in summaries[-1:])
        if run.status and not (
            is_explained or any(each.has_used_the_runtime for each in summaries)
        ):
            raise EttapError(
                f"{failed(run.status)} That was in no step of a lowering; mend it first."
            )
        write_recording(run, path)
        return 0 if any(each.has_failed_last for each in summaries[-1:]) else run.status


def _warm_up_the_runtime(command: str, flags: Mapping[str, Any]) -> None:
    if cores() > 1 and command != "lower" and not (flags.get("runner") or flags.get("device")):
        warm_up()


def _copied(pte: Path, folder: Path) -> Path:
    """With its .ptd, as they are before the command runs."""
    shutil.copyfile(existing(pte, "shipped program", kinds=["program"]), copy := folder / pte.name)
    if pte.with_suffix(".ptd").is_file():
        shutil.copyfile(pte.with_suffix(".ptd"), copy.with_suffix(".ptd"))
    return copy
