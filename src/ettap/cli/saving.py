"""The files that commands write. None takes the place of a user's own file unasked."""

from pathlib import Path
from typing import Any

from ettap._files import is_stream, writable
from ettap.errors import EttapError

# How a file of each kind that ettap wrote begins or ends.
_MARKS = {
    "json": (b'"format": "ettap-report"',),
    "fix": (b'"format": "ettap-fix"',),
    "program": (),
    "recording": (b"ettap-recording",),
    "html": (b'<meta name="generator" content="ettap">',),
    "csv": (b'"name","module","ops","source"', b'"method","module","change"'),
    "markdown": (b"<!-- Written by ettap. -->",),
}
_NEAR_THE_END = 256


def refuse_to_replace(force: bool, *paths: Path) -> None:
    for path in map(writable, paths):
        if path.exists() and not force and not is_stream(path):
            raise EttapError(f"{str(path)!r} exists. Choose another name, or pass --force.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise EttapError("Two of the files to write have the same name. Give each its own.")


class Forms:
    """The files that a command is to write, by form. An earlier one of that form is replaced."""

    def __init__(self, force: bool, **paths: Path | None) -> None:
        self._paths = {form: path for form, path in paths.items() if path}
        refuse_to_replace(True, *self._paths.values())
        for form, path in self._paths.items():
            if not _is_replaceable(path, form):
                refuse_to_replace(force, path)

    def write(self, result: Any) -> None:
        """All that can be written."""
        problems = []
        for form, path in self._paths.items():
            try:
                getattr(result, f"to_{form}")(path)
            except EttapError as error:
                problems.append(str(error))
        if problems:
            raise EttapError("\n".join(problems))


def _is_replaceable(path: Path, form: str) -> bool:
    if is_stream(path) or not path.is_file():
        return False
    with path.open("rb") as file:
        ends = file.read(_NEAR_THE_END)
        file.seek(max(0, path.stat().st_size - _NEAR_THE_END))
        ends += file.read()
    return not ends or any(mark in ends for mark in _MARKS[form])
