"""Reading and writing the user's files, and ettap's temporary ones."""

import errno
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ettap._kinds import KINDS, Kind, kind_of
from ettap._limits import LARGE_FILE, Limit
from ettap._processes import line_of, removed_at_the_end
from ettap.errors import EttapError, NoSpaceError, StageError

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DESCRIPTORS = ("/dev/fd/*", "/proc/*/fd/*")
_BLOCK, _NEARLY_FULL = 4096, 2**16

StrPath = str | os.PathLike[str]


def existing(
    path: StrPath, what: str, limit: Limit = LARGE_FILE, *, kinds: Sequence[Kind] = ()
) -> Path:
    """Return `path` if it is a file that can be read, and not known to be of another kind.

    `what` names it in the error.
    """
    file = Path(path)
    if not file.is_file():
        problem = "is a folder, not a file" if file.is_dir() else "does not exist"
        raise EttapError(f"The {what} {str(file)!r} {problem}. Check the path.")
    if not os.access(file, os.R_OK):
        raise EttapError(f"The {what} {str(file)!r} cannot be read. Check its permissions.")
    if kinds and (kind := kind_of(file)) and kind not in kinds:
        name, use = KINDS[kind]
        raise EttapError(
            f"{str(file)!r} is {name}, and no {what}. {use.replace('FILE', line_of([str(file)]))}."
        )
    return limit.check_file(file)


def is_stream(path: Path) -> bool:
    """A pipe or a device, or a name of an open descriptor, such as /dev/stdout."""
    is_descriptor = path.parent == Path("/dev") or any(map(path.match, _DESCRIPTORS))
    return path.exists() and not path.is_dir() and (is_descriptor or not path.is_file())


def writable(path: StrPath) -> Path:
    """Return `path` if a file can be put there, so that long work is not done in vain."""
    file = Path(path)
    with writing(file):
        if file.is_dir():
            raise EttapError(f"Cannot write {str(file)!r}: it is a folder. Give a file name.")
        if file.exists() and not os.access(file, os.W_OK):
            raise EttapError(f"Cannot write {str(file)!r}: it is read-only. Choose another name.")
        if not is_stream(file):
            if not (folder := Path(os.path.realpath(file)).parent).is_dir():
                raise EttapError(
                    f"Cannot write {str(file)!r}: its folder does not exist. Create it first."
                )
            with _part_in(folder) as probe:
                probe.write_bytes(bytes(_BLOCK))
    return file


def read_text(path: Path) -> str:
    """A user's text, in any of Unicode's encodings."""
    try:
        with path.open("rb") as file:
            return path.read_text(json.detect_encoding(file.read(4)))
    except UnicodeError as error:
        raise EttapError(f"{str(path)!r} is not Unicode text. Save it as UTF-8.") from error


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as new:
        new.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a file that takes the place of `path` only if the block succeeds.

    A link stays, and its target is replaced. A pipe stays, and is given the bytes.
    """
    if is_stream(file := writable(path)):
        with scratch() as folder:
            yield (new := folder / "new")
            with writing(file), new.open("rb") as source, file.open("ab") as sink:
                shutil.copyfileobj(source, sink)
        return
    target = Path(os.path.realpath(file))
    with writing(file), _part_in(target.parent) as new:
        yield new
        with suppress(OSError):
            shutil.copymode(target, new)
        os.replace(new, target)


@contextmanager
def _part_in(folder: Path) -> Iterator[Path]:
    with removed_at_the_end(part := folder / f".ettap-{secrets.token_hex(6)}.part"):
        yield part


@contextmanager
def writing(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save raises the latter.
        if (cause := _os_error(error)) is None:
            raise
        raise EttapError(
            f"Cannot write {str(file)!r}: {cause.strerror}. Choose another place."
        ) from error


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder. What fails in the block for lack of space says so."""
    folder = Path(tempfile.gettempdir(), f"ettap-{secrets.token_hex(6)}").absolute()
    with removed_at_the_end(folder), space_checked():
        folder.mkdir(0o700)
        yield folder


@contextmanager
def space_checked() -> Iterator[None]:
    """A full disk makes others' code fail in many ways, none of which is the model's fault."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, EttapError) and not isinstance(error, StageError)
        if not is_explained and (is_out_of_space(error) or is_full()):
            raise NoSpaceError(tempfile.gettempdir()) from error
        raise


def is_full() -> bool:
    return shutil.disk_usage(tempfile.gettempdir()).free < _NEARLY_FULL


def is_out_of_space(error: BaseException) -> bool:
    return getattr(_os_error(error), "errno", None) in _NO_SPACE


def _os_error(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error
