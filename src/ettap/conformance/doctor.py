"""`ettap doctor`: which backends lower and run here. Each is tried, not looked up."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ettap.backends import Backend
from ettap.conformance.probes import RIGHT_DB, Siblings, probe_input
from ettap.eager.metrics import compare
from ettap.errors import EttapError, NoRuntimeError, RunError, RuntimeNotInstalledError, first_line
from ettap.lowering.lowering import Lowering
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.search.crash.missing import without_kernel
from ettap.targets.api import run
from ettap.targets.emulator import CORES, EVERY_CORE, EmulatedCore


@dataclass(frozen=True)
class Health:
    """Whether one backend lowers and runs here."""

    backend: str
    lowers: bool
    runs: bool
    next_step: str = ""


def examine_backend(backend: Backend) -> Health:
    lowers = False
    try:
        backend.set_up()
        if backend.partitioner is None:
            raise EttapError("It has no default partitioner. Pass yours as partitioner=.")
        model, inputs = Siblings().eval(), probe_input()
        with torch.no_grad():
            subject = exported_model(model, inputs)
            if not backend.has_float:
                subject = quantized(subject, scheme_of(subject, "int8", backend))
        partitioners = [TappingPartitioner(backend.partitioner(subject.is_quantized))]
        exported = {"forward": subject.exported}
        program, lowers = Lowering.by_default(backend, partitioners).program(exported), True
        (actual,) = run(program, inputs)
        sqnr = compare(reference=subject.exported.module()(*inputs).detach(), actual=actual).sqnr
    except EttapError as error:
        # A .pte may name a backend as another, and has no name at all for a library of kernels.
        if isinstance(error, RuntimeNotInstalledError) or _lacks_its_kernels(backend, error):
            error = RuntimeNotInstalledError(backend.title, backend.runtime_hint)
        also = " Without it, ettap simulates the converted program."
        is_simulated = isinstance(error, NoRuntimeError) and bool(
            backend.simulator or backend.kernels
        )
        return Health(
            backend.name, lowers, False, " ".join(str(error).split()) + also * is_simulated
        )
    except Exception as error:
        advice = f"{first_line(error)}. Check that its SDK fits this version of executorch."
        return Health(backend.name, lowers, False, advice)
    wrong = (
        f"A small model comes out wrong ({sqnr:.0f} dB). Run `ettap check-backend {backend.name}`."
    )
    return Health(backend.name, True, True, "" if sqnr > RIGHT_DB else wrong)


def _lacks_its_kernels(backend: Backend, error: EttapError) -> bool:
    """The runtime lists no kernels, so only its refusal to load tells."""
    if backend.kernels is None or not isinstance(error, RunError):
        return False
    return any(name.startswith(backend.kernels.namespace) for name in without_kernel(error.said))


def examine_emulator() -> Iterator[Health]:
    """A line for each emulated core, or one for all if they have the same answer."""
    steps = dict.fromkeys(CORES, "")
    for core in CORES:
        try:
            EmulatedCore.trusted(core)
        except EttapError as error:
            steps[core] = str(error)
    if len(answers := set(steps.values())) == 1:
        steps = {EVERY_CORE: answers.pop()}
    for device, step in steps.items():
        yield Health(f"--device {device}", True, not step, step)
