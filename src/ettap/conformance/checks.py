"""`ettap check-backend`: the checks of whether a backend can be tapped truthfully."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import Tensor, nn

from ettap import _upstream
from ettap.backends import Backend, Payload, backend_named
from ettap.backends.base import Variant
from ettap.conformance.probes import (
    CONSUMERS,
    PRODUCERS,
    RIGHT_DB,
    Calls,
    Pairs,
    Siblings,
    language_probe,
    probe_input,
)
from ettap.eager.interpreter import Interpreter
from ettap.eager.metrics import compare, same_bits
from ettap.errors import EttapError, NoRuntimeError, first_line
from ettap.etrecord.describe import describe
from ettap.etrecord.facts import changed_operators
from ettap.etrecord.manifest import Record
from ettap.lowering.lowering import Lowering
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.graph.fusion import FusionRules
from ettap.targets.integer_interface import as_float
from ettap.targets.raw import to_bytes
from ettap.targets.results import Outputs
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
        make: Callable[[], tuple[nn.Module, dict[str, Calls]]],
        recipe: str | None = None,
        variant: Variant | None = None,
    ) -> None:
        assert kit.backend.partitioner is not None
        self._kit, self._is_quantized = kit, recipe is not None
        self._variant, self._exported = variant or Variant(kit.backend.partitioner), {}
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model, self.calls = make()
            for name, calls in self.calls.items():
                subject = exported_model(model.eval(), calls)
                self._exported[name] = (
                    quantized(subject, scheme_of(subject, recipe, kit.backend))
                    if recipe
                    else subject
                ).exported

    def _lower(self, *, tapped: bool) -> ExecutorchProgramManager:
        backend, variant = self._kit.backend, self._variant
        wrapper = _WithRules(backend, variant.partitioner(self._is_quantized))
        lowering = Lowering.by_default(
            replace(backend, lower=variant.lower or backend.lower),
            [wrapper if tapped else wrapper.inner],
        )
        return replace(lowering, backend_config=variant.backend_config()).program(self._exported)

    @cached_property
    def plain(self) -> ExecutorchProgramManager:
        return self._lower(tapped=False)

    @cached_property
    def tapped(self) -> ExecutorchProgramManager:
        return self._lower(tapped=True)

    def run(
        self, program: ExecutorchProgramManager, method: str, record: Record | None = None
    ) -> list[Outputs]:
        """With a `record`, the taps come home too."""
        graph = record.reference if record else self._exported[method]
        try:
            with Session(program, method, self._kit.target, graph=graph) as session:
                if record:
                    session.expose(record.manifest)
                return session.call(list(map(list, self.calls[method])))
        except NoRuntimeError as error:
            raise _CannotTellError("it does not run here; pass a runner") from error

    def mistakes(self) -> Iterator[tuple[str, str]]:
        """What is wrong with each tap that is wrong, as a check's name and a sentence."""
        for method, calls in self.calls.items():
            record = describe(self.tapped, method)
            taps, replay = (
                self.run(self.tapped, method, record)[-1].taps,
                Interpreter(record.reference),
            )
            with torch.no_grad():
                *_, values = replay.run(map(list, calls), keep=set(replay.operators))
            tapped = {node.name: node for node in values if node.name in taps}
            expected = {name: values[node] for name, node in tapped.items()}
            for name, node in tapped.items():
                if not _is_right(expected[name], actual := as_float(taps[name], node)):
                    yield _classify(name, actual, expected)

    def payloads(self, program: ExecutorchProgramManager) -> list[Payload]:
        if (read := self._kit.backend.read_payload) is None:
            raise _CannotTellError("it has no read_payload")
        return [read(module) for module in _delegates(program)]

    def changed_outputs(self) -> list[int]:
        def outputs(program: ExecutorchProgramManager) -> list[Any]:
            return [x for name in self.calls for call in self.run(program, name) for x in call]

        pairs = zip(outputs(self.plain), outputs(self.tapped), strict=True)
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
        self.target = Target.of(runner, None, simulate, device).as_one("check-backend")
        if simulate and self.backend.backend_id not in self.target.simulated:
            raise EttapError(f"{self.backend.title} has no simulator. Leave out --simulate.")
        if self.backend.kernels:
            raise EttapError(f"{self.backend.title} has no delegate, so it needs no taps.")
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
        ways = [f"also with {', '.join(self.backend.variants)}"] * bool(self.backend.variants)
        detail = "; ".join((problems or ways * (name == "results")) + ["in simulation"] * runs)
        return CheckResult(name, "failed" if problems else "passed", detail)

    @cached_property
    def _probes(self) -> dict[str, _Probe]:
        recipes = [self._plainest, *(r for r in ("int8", "16a8w") if r in self.backend.quantizers)]
        found = {r or "float": _Probe(self, _siblings, r) for r in recipes}
        for setting, variant in self.backend.variants.items():
            for recipe in (*recipes[: variant.takes_float], recipes[-1]):
                make = partial(language_probe, variant.model)
                found[f"{recipe or 'float'} with {setting}"] = _Probe(self, make, recipe, variant)
        return found

    def _arrival(self) -> Iterator[str]:
        for label, probe in self._probes.items():
            for method in probe.calls:
                describe(probe.tapped, method)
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
        """Of the plainest model, and of each variant's."""
        plainest, found = self._plainest or "float", list[tuple[str, str]]()
        for label, probe in self._probes.items():
            if label == plainest or " with " in label:
                place = f"{label}: " * (label != plainest)
                found += ((check, place + sentence) for check, sentence in probe.mistakes())
        return found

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

        def make() -> tuple[nn.Module, dict[str, Calls]]:
            return Pairs(pairs), {"forward": [tuple(probe_input()[0] for _ in pairs)]}

        probe = _Probe(self, make, self._plainest)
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


def _siblings() -> tuple[nn.Module, dict[str, Calls]]:
    return Siblings(), {"forward": [probe_input()]}


def _delegates(program: ExecutorchProgramManager) -> list[Any]:
    graphs = (program.exported_program(name).graph_module for name in sorted(program.methods))
    return [item[1] for graph in graphs for item in get_lowered_submodules(graph)]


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
