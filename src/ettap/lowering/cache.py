"""Builds on disk. Those that were used longest ago go first."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ettap._files import cache_folder, replacing
from ettap.errors import EttapError
from ettap.lowering.libraries import Libraries
from ettap.workers import serializer as packing

LIMIT = "ETTAP_CACHE_MIB"
_DEFAULT_MIB = 4096
_FORMAT = {"format": "ettap-build", "version": 1}


@dataclass(frozen=True)
class Made:
    program: ExecutorchProgramManager
    notices: Sequence[str] = ()
    """What the wrapper had to say of its taps."""

    def write(self, path: Path, libraries: Libraries, shared: Sequence[Any]) -> None:
        header = {**_FORMAT, "notices": self.notices, "modules": libraries.before_and_after()}
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("header.json", json.dumps(header))
            with archive.open("program", "w", force_zip64=True) as file:
                packing.dump(self.program, file, shared)

    @staticmethod
    def read(path: Path, libraries: Libraries, shared: Sequence[Any]) -> "Made | None":
        """None if there is no whole file, or its writer's libraries were not as these."""
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read("header.json"))
            if _FORMAT.items() <= header.items() and libraries.are_as(header["modules"]):
                with archive.open("program") as file:
                    program = packing.load(file, shared)
                    file.read()  # The checksum is compared at the end.
                return Made(program, header["notices"])
        return None


@dataclass(frozen=True)
class BuildCache:
    folder: Path
    limit: float
    """Bytes."""

    @staticmethod
    def of_the_user() -> "BuildCache | None":
        given = os.environ.get(LIMIT, "").strip() or str(_DEFAULT_MIB)
        if not given.replace(".", "", 1).isdecimal():
            raise EttapError(f"{LIMIT} is a number of MiB, or 0 for no cache; got {given!r}.")
        folder = cache_folder("builds") if float(given) else None
        return BuildCache(folder, float(given) * 2**20) if folder else None

    def taken(self, key: str) -> Path:
        """The file, if there is one, then counts as just used."""
        with contextlib.suppress(OSError):
            os.utime(path := self.folder / f"{key}.zip")
        return path

    def put(self, key: str, write: Callable[[Path], object]) -> None:
        """A build that cannot be kept is only made again."""
        with contextlib.suppress(Exception), replacing(self.folder / f"{key}.zip") as new:
            write(new)
            if (size := new.stat().st_size) > self.limit:
                raise OverflowError
            self.clear_down_to(self.limit - size)

    def clear_down_to(self, size: float) -> None:
        with contextlib.suppress(OSError):  # Another process may be clearing too.
            files = [(path.stat(), path) for path in self.folder.glob("*.zip")]
            for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
                if (size := size - stat.st_size) < 0:
                    path.unlink()
