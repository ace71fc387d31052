"""The recording of a process under a watched command. That process makes the tapped builds too.

So they have all its state: its patches, its operators, and whatever it has set in a library.
"""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from ettap._files import space_checked
from ettap.errors import EttapError, StageError
from ettap.lowering.background import BackgroundBuild, is_worth_it
from ettap.lowering.lowering import replayable
from ettap.lowering.recorded import RecordedLowering
from ettap.lowering.tapped import TapRequest
from ettap.passes.thinning import DEFAULT_BUDGET
from ettap.recording import file
from ettap.recording.apply import FixApplier
from ettap.recording.exchange import FIX, HAS_ROOM, IMPORTS, RECORDING, Summary, write_json
from ettap.recording.exports import Exports
from ettap.recording.format import StoredLowering
from ettap.recording.hooks import Call, unheard
from ettap.recording.process import CommandProcess
from ettap.recording.recording import checked
from ettap.recording.storing import Builds, described, stored_lowering, tapped_builds
from ettap.recording.watcher import Watcher, not_followed
from ettap.report.fix_file import FixFile
from ettap.workers.users_code import installed_homes_of

_LARGE = 2**28
"""Bytes of weights."""


def watcher_for(shared: Path, of_the_parent: Watcher | None) -> Watcher:
    """A fork may lower what its parent has exported."""
    process, exports = CommandProcess(shared), of_the_parent.exports if of_the_parent else None
    watcher: FixApplier | ProcessRecorder = (
        FixApplier(FixFile.load(shared / FIX), exports, process)
        if (shared / FIX).exists()
        else ProcessRecorder(exports, process)
    )
    process.at_the_end(watcher.summary)
    return watcher


class ProcessRecorder(Watcher):
    """Writes the recording as its process ends. On Linux a fork makes the tapped builds before."""

    def __init__(self, exports: Exports | None, process: CommandProcess) -> None:
        super().__init__(exports, process)
        self.request, self.folder = process.request, process.folder
        self._taps = TapRequest(budget=self.request.tap_budget or DEFAULT_BUDGET)
        self._background: BackgroundBuild | None = None
        self._begun: RecordedLowering | None = None
        self._whole: RecordedLowering | None = None
        self._has_seen_a_model = False

    def hear(self, event: str, call: Call, arguments: dict[str, Any]) -> Any:
        models = (x for x in arguments.values() if isinstance(x, nn.Module | ExportedProgram))
        if not self._has_seen_a_model and (model := next(models, None)) is not None:
            self._has_seen_a_model = True
            with contextlib.suppress(Exception):
                if sum(weight.nbytes for weight in model.parameters()) < _LARGE:
                    (self.folder / HAS_ROOM).touch()
        return super().hear(event, call, arguments)

    def shown(self, recording: RecordedLowering) -> None:
        modules = (m for e in recording.exports.values() if e.module for m in e.module.modules())
        write_json(self.folder / IMPORTS, installed_homes_of(map(type, modules)))

    def partitioning(self, recording: RecordedLowering) -> None:
        if (
            self._begun
            or not self.request.has_taps
            or recording.number != (self.request.lowering or 1)
        ):
            return
        self._begun, names = recording, self._methods_of(recording)
        begun = replayable(
            replace(recording, edges={name: recording.edges[name] for name in names})
        )
        if (
            sys.platform == "linux"
            and len(begun.steps) == len(recording.steps)
            and is_worth_it(begun)
        ):
            with unheard(), contextlib.suppress(OSError):
                self._background = BackgroundBuild(begun, self._taps, in_a_fork=True)

    def emitting(self, recording: RecordedLowering) -> None:
        if self._background and self._begun and not self._whole:
            done = list(map(id, self._begun.steps))
            if (
                recording.edges is self._begun.edges
                and list(map(id, recording.steps[: len(done)])) == done
            ):
                self._whole, whole = recording, replayable(recording)
                later = len(recording.steps) - len(done)
                self._background.tell(replace(whole, steps=whole.steps[len(whole.steps) - later :]))

    def summary(self) -> Summary:
        with self._background or contextlib.nullcontext(), space_checked():
            if self.trouble:
                return Summary(not_followed(self.trouble))
            if lowerings := self.lowerings():
                key = bytes.fromhex(self.request.key)
                file.write(map(self._stored, lowerings), self.folder / RECORDING, key)
        return Summary(
            has_failed_last=any(isinstance(each.outcome, StageError) for each in lowerings[-1:]),
            has_used_the_runtime=self.has_used_the_runtime,
            is_finished=self.has_finished_any,
        )

    def _methods_of(self, recording: RecordedLowering) -> list[str]:
        return [name for name in recording.methods if self.request.method in (None, name)]

    def _stored(self, watched: RecordedLowering) -> StoredLowering:
        try:
            recorded = checked(watched)
        except EttapError as error:
            return StoredLowering(described(watched), watched.number, str(error))

        def tapped() -> Builds:
            whole, parts = self._whole, ("edges", "steps", "backend_config")
            is_same = whole and all(
                getattr(watched, each) is getattr(whole, each) for each in parts
            )
            early = self._background.results if self._background and is_same else {}
            names = self._methods_of(recorded) * self.request.has_taps
            return tapped_builds(recorded, self._taps, names, self._process.guard, early)

        return stored_lowering(recorded, tapped)
