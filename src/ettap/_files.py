"""Reading and writing the user's files."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ettap._limits import LARGE_FILE, Limit
from ettap.errors import EttapError

StrPath = str | os.PathLike[str]


def existing(path: StrPath, what: str, limit: Limit = LARGE_FILE) -> Path:
    """Return `path` if it is a file that can be read. `what` names it in the error."""
    file = Path(path)
    if not file.is_file():
        problem = "is a folder, not a file" if file.is_dir() else "does not exist"
        raise EttapError(f"The {what} {str(file)!r} {problem}. Check the path.")
    if not os.access(file, os.R_OK):
        raise EttapError(f"The {what} {str(file)!r} cannot be read. Check its permissions.")
    return limit.check_file(file)


def writable(path: StrPath) -> Path:
    """Return `path` if a file can be put there, so that long work is not done in vain."""
    file = Path(path)
    if file.is_dir():
        raise EttapError(f"Cannot write {str(file)!r}: it is a folder. Give a file name.")
    if not file.parent.is_dir():
        raise EttapError(f"Cannot write {str(file)!r}: its folder does not exist. Create it first.")
    return file


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` only if the block succeeds."""
    file = writable(path)
    scratch = file.with_name(f".ettap-{secrets.token_hex(6)}.part")
    try:
        yield scratch
        os.replace(scratch, file)
    except OSError as error:
        raise EttapError(f"Cannot write {str(file)!r}: {error.strerror}.") from error
    finally:
        scratch.unlink(missing_ok=True)
