"""`ettap check-backend`: the checks of whether a backend can be tapped truthfully."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import Tensor, nn

from ettap import _upstream
from ettap.backends import Backend, Payload, backend_named
from ettap.conformance.probes import (
    CONSUMERS,
    PRODUCERS,
    RIGHT_DB,
    Attention,
    Pairs,
    Siblings,
    probe_input,
)
from ettap.eager.interpreter import Interpreter
from ettap.eager.metrics import compare, same_bits
from ettap.errors import EttapError, NoRuntimeError, first_line
from ettap.etrecord.describe import describe
from ettap.etrecord.facts import changed_operators
from ettap.lowering.lowering import Lowering
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.graph.fusion import FusionRules
from ettap.targets.raw import to_bytes
from ettap.targets.runners import Command
from ettap.targets.session import Session
from ettap.targets.target import Target

CHECKS = {
    "arrival": "Every tap is an output of its delegate",
    "order": "Taps come in the order of the graph's outputs",
    "layout": "Taps have the graph's memory layout",
    "dtype": "Taps have the graph's dtype",
    "values": "Taps hold their nodes' values",
    "results": "Taps leave the outputs bitwise equal",
    "operators": "Taps leave the payload's operators alone",
    "fusions": "The rules know every fusion",
}
_WITHOUT_A_RUN = ("arrival", "operators")


@dataclass(frozen=True)
class CheckResult:
    """The result of one check: passed, failed or skipped, and why."""

    name: str
    """A key of `CHECKS`."""
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


class _CannotTellError(Exception):
    """A check needs something that this backend, or this machine, does not have."""


@_upstream.exclusive()
def check_backend(
    backend: str | Backend,
    *,
    runner: Command | None = None,
    device: str | None = None,
    simulate: bool | None = None,
    progress: Callable[[str], None] | None = None,
) -> list[CheckResult]:
    """Lower small probes with and without taps, run them where that is possible, and compare.

    Args:
        backend: A backend's name, or a `Backend` that need not be registered yet.
        runner: For a backend that the installed runtime lacks. As for `run`, as is `device`.
        simulate: As for `diagnose`.
        progress: Is told of each check.
    """
    kit, results = ConformanceChecks(backend, runner, simulate, device), []
    for name, title in CHECKS.items():
        if progress:
            progress(title)
        results.append(kit.check(name))
    return results


class _WithRules(TappingPartitioner):
    """A tapping partitioner with the fusion rules of the backend under test."""

    def __init__(self, backend: Backend, inner: Partitioner) -> None:
        super().__init__(inner)
        self._rules = backend.fusion

    def rules_for(self, backend_id: str) -> FusionRules:
        return self._rules


class _Probe:
    """One model, lowered with and without taps when that is first asked for."""

    def __init__(
        self,
        kit: "ConformanceChecks",
        make: Callable[[], tuple[nn.Module, Any]],
        recipe: str | None = None,
        partitioner: Callable[[bool], Partitioner] | None = None,
    ) -> None:
        self._kit, self._is_quantized = kit, recipe is not None
        self._partitioner = partitioner or kit.backend.partitioner
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model, self.inputs = make()
            subject = exported_model(model.eval(), self.inputs)
            self._exported = (
                quantized(subject, scheme_of(subject, recipe, kit.backend)) if recipe else subject
            ).exported

    def _lower(self, *, tapped: bool) -> ExecutorchProgramManager:
        assert self._partitioner is not None
        wrapper = _WithRules(self._kit.backend, self._partitioner(self._is_quantized))
        partitioners = [wrapper if tapped else wrapper.inner]
        return Lowering(self._kit.backend, partitioners).program({"forward": self._exported})

    @cached_property
    def plain(self) -> ExecutorchProgramManager:
        return self._lower(tapped=False)

    @cached_property
    def tapped(self) -> ExecutorchProgramManager:
        return self._lower(tapped=True)

    def run(self, program: ExecutorchProgramManager, *, taps: bool = False) -> Any:
        try:
            record = describe(program, "forward") if taps else None
            graph = record.reference if record else None
            with Session(program, "forward", self._kit.target, graph=graph) as session:
                if record:
                    session.expose(record.manifest)
                return session.call([list(self.inputs)])[0]
        except NoRuntimeError as error:
            raise _CannotTellError("it does not run here; pass a runner") from error

    def payloads(self, program: ExecutorchProgramManager) -> list[Payload]:
        if (read := self._kit.backend.read_payload) is None:
            raise _CannotTellError("it has no read_payload")
        return [read(module) for module in _delegates(program)]

    def changed_outputs(self) -> list[int]:
        pairs = zip(self.run(self.plain), self.run(self.tapped), strict=True)
        return [index for index, (one, other) in enumerate(pairs) if not same_bits([one], [other])]

    def changed_operators(self) -> str:
        sides = map(self.payloads, (self.plain, self.tapped))
        return changed_operators(*([op for p in side for op in p.operators()] for side in sides))


class ConformanceChecks:
    """The checks of one backend. They share their lowerings."""

    def __init__(
        self,
        backend: str | Backend,
        runner: Command | None = None,
        simulate: bool | None = None,
        device: str | None = None,
    ) -> None:
        self.backend = backend if isinstance(backend, Backend) else backend_named(backend)
        self.target = Target.of(runner, None, simulate, device)
        if simulate and self.backend.backend_id not in self.target.simulated:
            raise EttapError(f"{self.backend.title} has no simulator. Leave out --simulate.")
        if self.backend.partitioner is None:
            raise EttapError(f"{self.backend.title} has no partitioner. Give its Backend one.")
        self.backend.set_up()
        self._plainest = None if self.backend.has_float else "int8"

    def check(self, name: str) -> CheckResult:
        try:
            problems = list(getattr(self, f"_{name}")())
        except _CannotTellError as reason:
            return CheckResult(name, "skipped", str(reason))
        except Exception as error:  # Whatever the backend raises with taps is a finding.
            problems = [
                " ".join(str(error).split()) if isinstance(error, EttapError) else first_line(error)
            ]
        runs = self.backend.backend_id in self.target.simulated and name not in _WITHOUT_A_RUN
        detail = "; ".join(problems + ["in simulation"] * runs)
        return CheckResult(name, "failed" if problems else "passed", detail)

    @cached_property
    def _probes(self) -> dict[str, _Probe]:
        recipes = [self._plainest, *(r for r in ("int8", "16a8w") if r in self.backend.quantizers)]
        found = {
            r or "float": _Probe(self, lambda: (Siblings(), probe_input()), r) for r in recipes
        }
        for setting, partitioner in self.backend.variants.items():
            for recipe in (recipes[0], recipes[-1]):
                label = f"{recipe or 'float'} with {setting}"
                found[label] = _Probe(self, _attention, recipe, partitioner)
        return found

    def _arrival(self) -> Iterator[str]:
        for label, probe in self._probes.items():
            describe(probe.tapped, "forward")
            modules = _delegates(probe.tapped)
            counts = [
                len(module.original_module.graph_signature.user_outputs) for module in modules
            ]
            if sum(counts) <= len(counts):
                yield f"{label}: no delegate holds two layers, so nothing could be tapped"
            if len(modules) != len(_delegates(probe.plain)):
                yield f"{label}: taps changed the number of delegates"
            if self.backend.read_payload:
                found = [len(set(payload.outputs)) for payload in probe.payloads(probe.tapped)]
                if found != counts:
                    yield f"{label}: the payloads have {found} distinct outputs, not {counts}"

    @cached_property
    def _mistakes(self) -> list[tuple[str, str]]:
        """What is wrong with each tap that is wrong, as a check's name and a sentence."""
        probe = self._probes[self._plainest or "float"]
        taps = probe.run(probe.tapped, taps=True).taps
        with torch.no_grad():
            replay = Interpreter(describe(probe.tapped, "forward").reference)
            (values,) = replay.run([list(probe.inputs)], keep=set(replay.operators))
        expected = {node.name: value for node, value in values.items() if node.name in taps}
        return [
            _classify(name, actual, expected)
            for name, actual in taps.items()
            if not _is_right(expected[name], actual)
        ]

    def _of_kind(self, kind: str) -> Iterator[str]:
        return (sentence for check, sentence in self._mistakes if check == kind)

    def _order(self) -> Iterator[str]:
        return self._of_kind("order")

    def _layout(self) -> Iterator[str]:
        return self._of_kind("layout")

    def _dtype(self) -> Iterator[str]:
        return self._of_kind("dtype")

    def _values(self) -> Iterator[str]:
        return self._of_kind("values")

    def _results(self) -> Iterator[str]:
        for label, probe in self._probes.items():
            if probe.changed_outputs():
                yield f"{label}: the outputs differ from the untapped program's"

    def _operators(self) -> Iterator[str]:
        for label, probe in self._probes.items():
            if change := probe.changed_operators():
                yield f"{label}: tapping {change}"

    def _fusions(self) -> Iterator[str]:
        for producer, consumer in self._missed(list(itertools.product(PRODUCERS, CONSUMERS))):
            yield f"it fuses {producer} with {consumer}"

    def _missed(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """Outputs tell which pair a tap disturbed. Operators do not, so the pairs are halved."""
        probe = _Probe(
            self, lambda: (Pairs(pairs), tuple(probe_input()[0] for _ in pairs)), self._plainest
        )
        try:
            found = [pairs[index] for index in probe.changed_outputs()]
        except _CannotTellError:
            found = []
            probe.payloads(probe.plain)  # With neither a run nor a reader, nothing can be told.
        rest = [pair for pair in pairs if pair not in found]
        if found:
            return found + (self._missed(rest) if rest else [])
        if not self.backend.read_payload or not probe.changed_operators():
            return []
        half = len(pairs) // 2
        return self._missed(pairs[:half]) + self._missed(pairs[half:]) if half else list(pairs)


def _attention() -> tuple[nn.Module, Any]:
    model = Attention()
    return model, model.example_inputs()


def _delegates(program: ExecutorchProgramManager) -> list[Any]:
    return [item[1] for item in get_lowered_submodules(program.exported_program().graph_module)]


def _is_right(reference: Tensor, actual: Tensor) -> bool:
    return compare(reference=reference, actual=actual).sqnr > RIGHT_DB


def _classify(name: str, actual: Tensor, expected: dict[str, Tensor]) -> tuple[str, str]:
    reference = expected[name]
    for other, value in expected.items():
        if _is_right(value, actual):
            return "order", f"{name} holds the value of {other}"
    if _is_right(reference.flatten().sort().values, actual.flatten().sort().values):
        return "layout", f"{name} holds the right numbers in another arrangement"
    data = bytearray(to_bytes(actual, range(actual.dim())))
    for dtype in (torch.float16, torch.bfloat16):
        as_half = torch.frombuffer(data, dtype=dtype)[: reference.numel()]
        if _is_right(reference.flatten(), as_half.float()):
            return "dtype", f"{name} holds {dtype} in a {reference.dtype} tensor"
    return (
        "values",
        f"{name} is {compare(reference=reference, actual=actual).sqnr:.0f} dB from its value",
    )
