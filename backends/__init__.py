"""What ettap knows about each backend, as data. No SDK is imported until it is used."""

import functools
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from executorch.exir.backend.partitioner import Partitioner

from ettap.backends.arm import ETHOS_U, TOSA, VGF
from ettap.backends.base import (
    Arithmetic,
    Backend,
    Contents,
    Converter,
    Interior,
    Payload,
    Simulation,
    Step,
)
from ettap.backends.coreml import CORE_ML
from ettap.backends.generic import generic_backend
from ettap.backends.openvino import OPENVINO
from ettap.backends.qnn import QNN
from ettap.backends.vulkan import VULKAN
from ettap.backends.xnnpack import XNNPACK
from ettap.errors import EttapError
from ettap.passes.graph.fusion import Fusion, FusionRules

__all__ = [
    "Arithmetic",
    "Backend",
    "Contents",
    "Converter",
    "Fusion",
    "FusionRules",
    "Interior",
    "Payload",
    "Simulation",
    "Step",
    "backend_for",
    "backend_named",
    "backend_of",
    "known_backends",
]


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
    return (*added, XNNPACK, QNN, OPENVINO, CORE_ML, VULKAN, VGF, TOSA, ETHOS_U)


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


def backend_of(partitioner: Any) -> Backend:
    """The backend of a partitioner, or of the first of a list. Without one it is XNNPACK."""
    if isinstance(partitioner, list | tuple) and partitioner:
        return backend_of(partitioner[0])
    if hasattr(partitioner, "inner"):
        return backend_of(partitioner.inner)
    if not isinstance(partitioner, Partitioner):
        return XNNPACK
    if spec := getattr(partitioner, "delegation_spec", None):
        return backend_for(spec.backend_id)
    # Only its partitions will tell. XNNPACK's quantizers are the ones that other backends borrow.
    unknown = generic_backend(type(partitioner).__name__)
    return replace(unknown, quantizers=XNNPACK.quantizers, group_sizes=XNNPACK.group_sizes)
