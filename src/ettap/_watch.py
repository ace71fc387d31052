"""The start of every Python process under a watched command. It imports nothing new.

`ettap.pth` imports this file. For an environment without ettap, a copy of it is `sitecustomize` on
PYTHONPATH. Only when the process imports torch is anything more of ettap loaded.
"""

import os
import sys

VARIABLE = "ETTAP_WATCH"
"""It names the folder that the command's processes share with ettap."""
PATHS = "paths"
"""A file there that lists the folders of ettap's environment. Its time is the command's start."""
_WRITES, _LEAVES_THE_REST = os.O_WRONLY | os.O_RDWR, os.O_APPEND | os.O_EXCL


class _AwaitsTorch:
    """An import finder that finds nothing, and starts the watching when torch is imported."""

    def __init__(self, folder: str) -> None:
        self._folder, self._has_started = folder, False

    def find_spec(self, name: str, *place: object) -> None:
        if name == "torch" and not self._has_started and os.path.isdir(self._folder):
            self._has_started = True
            others = (each for each in sys.meta_path if each is not self)
            if any(each.find_spec(name, None) for each in others):
                _module("ettap.recording.listener", self._folder).listen(self._folder)


def _module(name: str, folder: str):  # type: ignore[no-untyped-def]
    """From this environment if it has ettap, and else from ettap's own, which goes last."""
    import importlib.util
    import site

    if importlib.util.find_spec("ettap") is None:
        with open(os.path.join(folder, PATHS), "rb") as file:
            for path in file.read().split(b"\0"):
                site.addsitedir(os.fsdecode(path))
    return importlib.import_module(name)


def before_writing(path: object, *, and_inside: bool = False) -> None:
    """Back up a file of the user's, if this command must not replace it."""
    folder = _FOLDER
    is_path = isinstance(path, (str, bytes, os.PathLike))
    if (
        not is_path
        or not folder
        or _busy
        or not os.path.isdir(backups := os.path.join(folder, "backups"))
    ):
        return
    name = os.path.abspath(os.fsdecode(path))  # type: ignore[arg-type]
    if "__pycache__" in name or name.startswith(folder):
        return
    _busy.append(True)
    try:
        since = os.stat(os.path.join(folder, PATHS)).st_mtime_ns
        tree = os.walk(name) if and_inside else ()
        inside = [os.path.join(top, each) for top, _, names in tree for each in names]
        for file in inside or [name]:
            _module("ettap._janitor", folder).back_up(file, backups, since)
    finally:
        _busy.pop()


def _audit(event: str, given: tuple) -> None:  # type: ignore[type-arg]
    if event == "open":  # tempfile opens its whole folder so.
        if given[2] & _WRITES and not given[2] & _LEAVES_THE_REST:
            before_writing(given[0])
    elif event in _DESTROYING:
        for path in given[: _DESTROYING[event]]:
            before_writing(path, and_inside=True)


_DESTROYING = {"os.rename": 2, "os.remove": 1, "os.truncate": 1, "shutil.rmtree": 1}
"""Audit events, and how many of their arguments are paths."""
_FOLDER, _busy = os.environ.get(VARIABLE, ""), []  # type: ignore[var-annotated]

if _FOLDER and not any(type(each).__name__ == _AwaitsTorch.__name__ for each in sys.meta_path):
    sys.meta_path.insert(0, _AwaitsTorch(_FOLDER))
    if os.path.isdir(os.path.join(_FOLDER, "backups")):
        sys.addaudithook(_audit)

if __name__ == "sitecustomize":  # The environment's own is run too.
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    _THIS = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = _THIS
