"""Exit codes, and the handling of signals and of output that cannot be written.

However the command ends, its exit code says so. Python's own code, 1, would mean "faulty".
"""

import contextlib
import gc
import io
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ettap._processes import end_at_once
from ettap.cli.importing import has_loaded_users_code

BAD_INPUT = 2
_ENDING = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
_ONE_KEYSTROKE = 1.0
"""Within so many seconds, one signal may come both from the terminal and from a launcher."""

_signals: list[tuple[int, float]] = []


def _stop_on_signals() -> None:
    """One that is ignored, as under nohup, stays so."""

    def handler(number: int, frame: FrameType | None) -> None:
        if not _signals or time.monotonic() - _signals[-1][1] > _ONE_KEYSTROKE:
            _signals.append((number, time.monotonic()))
            _stop_once_it_is_safe(frame)

    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _stop_once_it_is_safe(interrupted: FrameType | None) -> None:
    """An exception during `import torch` can abort its native code, so that import ends first."""

    def is_torchs_import(frame: FrameType) -> bool:
        return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "torch"

    def stop_at_its_end(frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and is_torchs_import(frame):
            stop_if_signalled()

    if any(is_torchs_import(frame) for frame, _ in traceback.walk_stack(interrupted)):
        sys.setprofile(stop_at_its_end)  # Python removes it as it raises.
    else:
        stop_if_signalled()


def signalled_code() -> int:
    """As a shell gives it; 0 if no signal has come."""
    return 128 + _signals[0][0] if _signals else 0


class _Interrupt(KeyboardInterrupt):
    """The exception by which a signal unwinds a command.

    If the class itself passes through `exec`, Python ends by the signal, whatever its code.
    """


def stop_if_signalled() -> None:
    """Other people's code may have swallowed the exception."""
    if _signals:
        raise _Interrupt


def exit_code_of(command: Callable[[], int]) -> int:
    """A signal unwinds the command as Ctrl-C does, and a failed print does not stop it."""
    output = _forgiving("stdout")
    _forgiving("stderr")
    try:
        _stop_on_signals()
        code = command()
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else 0
    except BaseException:
        if not _signals:
            sys.excepthook(*sys.exc_info())
        code = BAD_INPUT
    for number in _ENDING:  # Python would take a handler away before it unloads torch.
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ValueError):  # A command may have closed it.
        print(end="", flush=True)
    if _signals:
        return signalled_code()
    if output and output.failure:
        print(f"Error: cannot write to standard output: {output.failure}.", file=sys.stderr)
        return BAD_INPUT
    return code


def end_quickly(code: int = BAD_INPUT) -> None:
    """Python takes seconds to unload torch. Only the open files of the user's code need that."""
    if has_loaded_users_code():
        gc.unfreeze()
        return
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    end_at_once(code)


class _Forgiving(io.FileIO):
    """A file whose failed writes are noted, and not raised."""

    failure: str | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error.strerror
            return len(data)


def own_stream(descriptor: int, encoding: str) -> io.TextIOWrapper:
    raw = io.BufferedWriter(_Forgiving(descriptor, "w", closefd=descriptor > 2))
    return io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True)


def _forgiving(name: str) -> Any:
    if (stream := getattr(sys, name)) is None or stream.isatty():
        return None
    text: Any = own_stream(stream.fileno(), stream.encoding)
    setattr(sys, name, text)
    setattr(sys, f"__{name}__", text)
    return text.buffer.raw
