"""The builds of one job that need not be made in this process."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ettap.backends import backend_of
from ettap.devtools.build.lowering import Lowering, NoDelegate, Programs
from ettap.devtools.cache.identity import Identity, Unknown
from ettap.devtools.cache.libraries import Libraries
from ettap.devtools.cache.shelf import Made, Shelf
from ettap.devtools.run.runtime import load_kernels


@dataclass(frozen=True)
class Reuse:
    """For a lowering that is, from partitioning on, a function of what ettap can see."""

    modules: Sequence[str]
    """Those that lower for its backends."""
    libraries: Libraries
    identity: Identity
    shelf: Shelf | None
    """None if no build is kept."""
    knows_the_passes: bool = True
    """Those before partitioning."""

    @staticmethod
    def of(lowering: Lowering, programs: Programs, shelf: Shelf | None) -> "Reuse | None":
        used = (backend_of(p) for p in lowering.partitioners if not isinstance(p, NoDelegate))
        homes = [backend.lowered_by for backend in (lowering.backend, *used)]
        if None in homes:
            return None
        modules = sorted({name for names in homes for name in names or ()})
        load_kernels()
        try:
            libraries, own = Libraries(modules), lowering.for_a_worker()
            facts = libraries.installation(), replace(own, transform_passes=None), dict(programs)
            identity = Identity(libraries.packages).with_(facts)
        except (Unknown, OSError):
            return None
        try:
            return Reuse(modules, libraries, identity.with_(own.transform_passes), shelf)
        except Unknown:
            return Reuse(modules, libraries, identity, None, False)

    def read(self, path: Path) -> Made | None:
        return Made.read(path, self.libraries, self.identity.shared)

    def kept(self, settings: Any) -> Made | None:
        """`settings` tell one build of the job from another."""
        key = self._key(settings)
        return self.read(self.shelf.taken(key)) if self.shelf and key else None

    def has(self, settings: Any) -> bool:
        key = self._key(settings)
        return bool(self.shelf and key and self.shelf.taken(key).exists())

    def keep(self, settings: Any, made: Made | Path) -> None:
        write: Callable[[Path], object]
        if isinstance(made, Path):
            write = partial(shutil.copyfile, made)
        else:
            write = partial(made.write, libraries=self.libraries, shared=self.identity.shared)
        if self.shelf and (key := self._key(settings)):
            self.shelf.put(key, write)

    def _key(self, settings: Any) -> str | None:
        with contextlib.suppress(Unknown):
            return str(self.identity.with_(settings))
        return None
