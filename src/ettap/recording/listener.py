"""The listener in a watched process. It loads the watcher only when the script first exports."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

from ettap import _watch
from ettap.errors import first_line
from ettap.recording.exchange import NOT_WATCHED
from ettap.recording.hooks import Call, listening, unheard
from ettap.workers.users_code import PYTHON_KERNELS, is_users

_STARTS = (
    "export",
    "quantize",
    "prepare",
    "prepare_for_training",
    "to_edge",
    "to_edge_and_lower",
    "to_backend",
    "to_executorch",
    "whole_to_backend",
)
_FOR_GOOD = contextlib.ExitStack()


def listen(folder: str) -> None:
    _FOR_GOOD.enter_context(listening(_Listener(Path(folder)).hear))


class _Listener:
    """Hears a process from the import of torch on. A fork of it gets a watcher of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, 0
        self._watcher: Any = None

    def hear(self, event: str, call: Call, arguments: dict[str, Any]) -> Any:
        if event == "save":  # torch writes these files in native code.
            _watch.before_writing(arguments["f"])
        elif event == "kernel" and is_users(arguments["fn"]):
            _note_kernel(**arguments)
        elif event in _STARTS and self._process != os.getpid():
            self._process = os.getpid()
            self._watcher = self._new_watcher()
        is_watched = self._watcher and self._process == os.getpid()
        return self._watcher.hear(event, call, arguments) if is_watched else call()

    def _new_watcher(self) -> Any:
        try:
            with unheard(), warnings.catch_warnings(action="ignore"):
                from ettap.recording.recorder import watcher_for

                return watcher_for(self._folder, self._watcher)
        except Exception as error:  # Its environment may lack ExecuTorch.
            with contextlib.suppress(OSError):
                (self._folder / NOT_WATCHED).write_text(first_line(error), "utf-8")
            return None


def _note_kernel(self: Any, op_name: Any, fn: Any, dispatch_key: str, **rest: Any) -> None:
    if isinstance(op_name, str):
        name = op_name if "::" in op_name else f"{self.ns}::{op_name}"
        PYTHON_KERNELS.setdefault(name, {})[dispatch_key or self.dispatch_key] = fn
