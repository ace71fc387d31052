"""A recording: the lowerings of one export, from a capture or from a file."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

from ettap import _upstream
from ettap._cache import account_key
from ettap._files import StrPath, replacing
from ettap.errors import EttapError, StageError
from ettap.etrecord.facts import LoweredProgram
from ettap.lowering.lowering import replayable
from ettap.lowering.recorded import RecordedLowering, checksum_of
from ettap.lowering.tapped import TapRequest
from ettap.recording import file
from ettap.recording.format import NOTHING_LOWERED
from ettap.recording.hooks import unheard
from ettap.recording.opening import opened_lowering
from ettap.recording.storing import described, stored_lowering, tapped_builds
from ettap.recording.watcher import Watcher, not_followed


class Recording(ABC):
    """The lowerings of one export. Print it to list them."""

    @abstractmethod
    def descriptions(self) -> list[str]: ...

    @abstractmethod
    def _lowering(self, position: int) -> RecordedLowering: ...

    def __repr__(self) -> str:
        lines = [f"  {number}. {each}" for number, each in enumerate(self.descriptions(), 1)]
        return "\n".join([f"{len(lines)} lowering(s):", *lines])

    def chosen(self, number: int | None) -> RecordedLowering:
        """By `lowering=`. It is `replayable`."""
        if (count := len(self.descriptions())) == 0:
            raise EttapError(NOTHING_LOWERED)
        number = 1 if number is None and count == 1 else number
        if not isinstance(number, int) or not 1 <= number <= count:
            raise EttapError(f"Pick one with --lowering N (lowering=N). The export made {self}")
        return self._lowering(number - 1)


class RecordingFile(Recording):
    """A recording that `ettap record` or `Capture.save` wrote."""

    def __init__(self, path: StrPath, *, trust: bool = False) -> None:
        self._content, self._trust = file.read(path), trust

    def descriptions(self) -> list[str]:
        return [each.description for each in self._content.lowerings]

    def _lowering(self, position: int) -> RecordedLowering:
        return opened_lowering(self._content, position, trust=self._trust)


@contextlib.contextmanager
def capture() -> Iterator["Capture"]:
    """Watch every lowering inside the block. What it yields is accepted wherever a model is.

    The programs that come out are the same as without it. Calls of them through ExecuTorch's Python
    runtime become the default inputs, and a model that is quantized inside the block with PT2E or
    torchao's `quantize_` gets its float form as the reference.
    """
    captured = Capture(watcher := Watcher())
    try:
        with watcher.watching():
            yield captured
    finally:
        captured.is_open = False


class Capture(Recording):
    """The recording that `ettap.capture` makes in this process. Print it to list its lowerings."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self.is_open = watcher, True

    @property
    def programs(self) -> list[LoweredProgram | None]:
        """What came out of each lowering; None if it failed or was not finished."""
        outcomes = (each.outcome for each in self._watcher.lowerings())
        return [None if isinstance(each, StageError) else each for each in outcomes]

    def descriptions(self) -> list[str]:
        return list(map(described, self._watcher.lowerings()))

    def chosen(self, number: int | None) -> RecordedLowering:
        if self.is_open:
            raise EttapError("The capture is still open. Leave its `with` block first.")
        if self._watcher.trouble:
            raise EttapError(not_followed(self._watcher.trouble))
        return super().chosen(number)

    def _lowering(self, position: int) -> RecordedLowering:
        return checked(self._watcher.lowerings()[position])

    def save(self, path: StrPath) -> None:
        """Write a file that every function and command takes in place of a model.

        Each method is lowered once more for it, with taps. The file holds the weights and inputs.
        """
        numbers = range(1, max(1, len(self.descriptions())) + 1)
        with replacing(path) as new, _upstream.exclusive(), unheard():
            stored = (
                stored_lowering(each, partial(tapped_builds, each, TapRequest(), each.methods))
                for each in map(self.chosen, numbers)
            )
            file.write(stored, new, account_key(create=True))


def checked(watched: RecordedLowering) -> RecordedLowering:
    """In its `replayable` form."""
    if checksum_of(watched.weights) != watched.checksum:
        raise EttapError(
            "The model's weights were changed in place after this lowering, so it cannot be "
            "made again. Pick the last lowering, or lower a copy of the model."
        )
    return replayable(watched)
