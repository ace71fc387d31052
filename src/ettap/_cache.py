"""This account's own folders: the cache of builds and recordings, and the key that signs code."""

import contextlib
import os
import secrets
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ettap._files import replacing
from ettap.errors import EttapError

LIMIT = "ETTAP_CACHE_MIB"
_DEFAULT_MIB = 4096
_KEY_BYTES = 32


def private_folder(variable: str, default: str, *inside: str) -> Path | None:
    """ettap's folder under an XDG base folder. None if another account could write to it."""
    with contextlib.suppress(OSError, RuntimeError):
        base = Path(os.environ.get(variable) or Path.home() / default)
        base.mkdir(0o700, parents=True, exist_ok=True)
        folder = base.resolve()
        for name in ("ettap", *inside):
            if not _cannot_be_swapped(folder):
                return None
            (folder := folder / name).mkdir(0o700, exist_ok=True)
            if not _is_private(folder := folder.resolve()):
                return None
        return folder
    return None


def cache_folder(*inside: str) -> Path | None:
    return private_folder("XDG_CACHE_HOME", ".cache", *inside)


def _is_private(path: Path, others: int = stat.S_IWGRP | stat.S_IWOTH) -> bool:
    """Windows has no such modes, and its home folders are private."""
    found = path.stat()
    return sys.platform == "win32" or (found.st_uid == os.getuid() and not found.st_mode & others)


def _cannot_be_swapped(folder: Path) -> bool:
    """Whether not just anyone can put another folder in place of one inside this."""
    mode = folder.stat().st_mode
    return sys.platform == "win32" or not mode & stat.S_IWOTH or bool(mode & stat.S_ISVTX)


def account_key(*, create: bool) -> bytes | None:
    """The secret by which this account knows its own recordings. Clearing the cache leaves it."""
    with contextlib.suppress(OSError):
        if (folder := private_folder("XDG_STATE_HOME", ".local/state")) is None:
            return None
        if create and not (folder / "key").exists():
            with contextlib.suppress(FileExistsError):
                descriptor = os.open(folder / "key", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                with open(descriptor, "wb") as file:
                    file.write(secrets.token_bytes(_KEY_BYTES))
        key = (folder / "key").read_bytes()
        return key if len(key) == _KEY_BYTES and _is_private(folder / "key", 0o077) else None
    return None


@dataclass(frozen=True)
class UserCache:
    """Files that only this account can write. Those that were used longest ago go first."""

    folder: Path
    limit: float
    """Bytes."""

    @staticmethod
    def of_this_account() -> "UserCache | None":
        given = os.environ.get(LIMIT, "").strip() or str(_DEFAULT_MIB)
        if not given.replace(".", "", 1).isdecimal():
            raise EttapError(f"{LIMIT} is a number of MiB, or 0 for no cache; got {given!r}.")
        folder = cache_folder() if float(given) else None
        return UserCache(folder, float(given) * 2**20) if folder else None

    def used(self, name: str) -> Path:
        """The file "KIND/NAME", which now counts as just used. Raises if there is none."""
        os.utime(path := self._path(name))
        if not _is_private(path):
            raise PermissionError(path)
        return path

    def keep(self, name: str, write: Callable[[Path], object]) -> Path:
        """Raises if the file cannot be kept, as when it is larger than the limit."""
        with replacing(path := self._path(name)) as new:
            write(new)
            new.chmod(0o600)
            if (size := new.stat().st_size) > self.limit:
                raise EttapError(f"It is larger than the cache may be ({LIMIT}).")
            self._clear_down_to(self.limit - size)
        return path

    def _path(self, name: str) -> Path:
        kind, file = name.split("/")
        if (folder := cache_folder(kind)) is None:
            raise PermissionError(self.folder / kind)
        return folder / file

    def _clear_down_to(self, size: float) -> None:
        with contextlib.suppress(OSError):  # Another process may be clearing too.
            files = [(path.stat(), path) for path in self.folder.glob("*/[!.]*")]
            for found, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
                if (size := size - found.st_size) < 0:
                    path.unlink()
