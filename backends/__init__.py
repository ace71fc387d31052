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
from ettap.backends.coreai import CORE_AI
from ettap.backends.coreml import CORE_ML
from ettap.backends.cortex_m import CORTEX_M
from ettap.backends.elsewhere import ELSEWHERE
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
    "backend_of_class",
    "backend_of_kernel",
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
    own = XNNPACK, QNN, OPENVINO, CORE_ML, CORE_AI, VULKAN, VGF, TOSA, ETHOS_U, CORTEX_M
    return (*added, *own, *ELSEWHERE)


def backend_for(backend_id: str) -> Backend:
    """The backend that a `DelegationSpec` names. An unknown one gets the generic rules."""
    known = (backend for backend in known_backends() if backend.backend_id == backend_id)
    return next(known, None) or generic_backend(backend_id)


def backend_named(name: str) -> Backend:
    for backend in known_backends():
        if _letters(backend.name) == _letters(name):
            return backend
    names = ", ".join(sorted({backend.name for backend in known_backends()}))
    raise EttapError(f"Unknown backend {name!r}. Choose from {names}, or pass its partitioner.")


def _letters(name: str) -> str:
    """So that "Core AI" is "coreai", and "cortex_m" is "cortex-m"."""
    return "".join(filter(str.isalnum, str(name).lower()))


def backend_of_class(name: str) -> Backend | None:
    """By the name of a partitioner's class."""
    return next(
        (each for each in known_backends() if name and each.partitioner_class == name), None
    )


def backend_of_kernel(operator: str) -> Backend | None:
    """The one whose own library has an operator, such as "cortex_m::softmax"."""
    space = operator.partition("::")[0]
    return next((b for b in known_backends() if b.kernels and b.kernels.namespace == space), None)


def backend_of(partitioner: Any) -> Backend:
    """The backend of a partitioner, or of the first of a list. Without one it is XNNPACK."""
    if isinstance(partitioner, list | tuple) and partitioner:
        return backend_of(partitioner[0])
    if hasattr(partitioner, "inner"):
        return backend_of(partitioner.inner)
    if not isinstance(partitioner, Partitioner):
        return XNNPACK
    if known := backend_of_class(type(partitioner).__name__):
        return known
    if spec := getattr(partitioner, "delegation_spec", None):
        return backend_for(spec.backend_id)
    # Only its partitions will tell. XNNPACK's quantizers are the ones that other backends borrow.
    unknown = generic_backend(type(partitioner).__name__)
    return replace(unknown, quantizers=XNNPACK.quantizers, group_sizes=XNNPACK.group_sizes)
