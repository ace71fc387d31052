"""What ettap knows about each backend, as data. No SDK is imported until it is used."""

import functools
from importlib.metadata import entry_points

from ettap.backends.base import Arithmetic, Backend
from ettap.backends.generic import generic_backend
from ettap.backends.xnnpack import XNNPACK
from ettap.errors import EttapError

__all__ = ["Arithmetic", "Backend", "backend_for", "backend_named", "known_backends"]


@functools.cache
def known_backends() -> tuple[Backend, ...]:
    """Those of the `ettap.backends` entry points, which take precedence, then ettap's own."""
    added = []
    for point in entry_points(group="ettap.backends"):
        backend = point.load()
        if not isinstance(backend, Backend):
            raise EttapError(
                f"The entry point {point.value!r} is not an ettap.backends.Backend. "
                "Mend or uninstall the package that declares it."
            )
        added.append(backend)
    return (*added, XNNPACK)


def backend_for(backend_id: str) -> Backend:
    """The backend that a `DelegationSpec` names. An unknown one gets the generic rules."""
    known = (backend for backend in known_backends() if backend.backend_id == backend_id)
    return next(known, None) or generic_backend(backend_id)


def backend_named(name: str) -> Backend:
    for backend in known_backends():
        if backend.name == str(name).lower():
            return backend
    names = ", ".join(sorted({backend.name for backend in known_backends()}))
    raise EttapError(f"Unknown backend {name!r}. Choose from {names}, or pass its partitioner.")
