"""The builds of one job that need not be made in this process."""

import contextlib
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager

from ettap.errors import EttapWarning
from ettap.lowering.cache import BuildCache, Made
from ettap.lowering.content_hash import ContentHash, UnhashableError
from ettap.lowering.libraries import Libraries, packages_of
from ettap.lowering.lowering import Lowering, Programs
from ettap.partitioner_wrappers.tapping import IN_BRANCHES
from ettap.targets.runtime import load_kernels


def identity_of(programs: Programs, modules: Sequence[str]) -> ContentHash:
    return ContentHash(packages_of(modules)).with_(dict(programs))


def noticed(lower: Callable[[], ExecutorchProgramManager]) -> Made:
    """With the wrapper's warnings in place of their being shown."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EttapWarning)
        program = lower()
    for item in (item for item in caught if item.category is not EttapWarning):
        warnings.warn_explicit(item.message, item.category, item.filename, item.lineno)
    said = (str(item.message) for item in caught if item.category is EttapWarning)
    return Made(program, [notice for notice in said if notice != IN_BRANCHES])


@dataclass(frozen=True)
class Reuse:
    """For a lowering that is, from partitioning on, a function of what ettap can see."""

    libraries: Libraries
    identity: ContentHash
    shelf: BuildCache | None
    """None if no build is kept."""
    knows_the_passes: bool = True
    """Those before partitioning."""

    @staticmethod
    def of(lowering: Lowering, programs: Programs, shelf: BuildCache | None) -> "Reuse | None":
        if (modules := lowering.modules) is None:
            return None
        load_kernels()
        graphs = lowering.starts_from(programs)
        try:
            libraries, own = Libraries(modules), lowering.for_a_worker()
            rest = libraries.installation(), replace(own, transform_passes=None)
            identity = identity_of(graphs, modules).with_(rest)
        except Exception:  # Whatever cannot be read is unknown too.
            return None
        try:
            passes = own.transform_passes if graphs is programs else "have done their work"
            return Reuse(libraries, identity.with_(passes), shelf)
        except UnhashableError:
            return Reuse(libraries, identity, None, False)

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
        with contextlib.suppress(UnhashableError):
            return str(self.identity.with_(settings))
        return None
