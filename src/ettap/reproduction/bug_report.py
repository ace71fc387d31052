"""What a repro's report says, each part of it tried first."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.eager.metrics import as_real, compare
from ettap.errors import EttapError
from ettap.measure.layers import call_text
from ettap.passes.graph.nodes import all_operators, is_quantization, op_name
from ettap.passes.graph.stretches import is_layer
from ettap.passes.graph.units import layers_in
from ettap.report.types import Culprit, Mismatch
from ettap.report.words import MOST_LISTED, SIMULATED, origin
from ettap.reproduction import inline, texts
from ettap.search.ablate import delegable_units
from ettap.search.outcome import Outcome
from ettap.search.trial import Trials


@dataclass(frozen=True)
class FailingGraph:
    """A graph, and how it fails."""

    trials: Trials
    outcome: Outcome
    atol: list[float]
    mismatches: tuple[Mismatch, ...] = ()

    @staticmethod
    def of(trials: Trials, outcome: Outcome, actual: Path) -> "FailingGraph":
        """`actual` is the file of its outputs, if they are wrong."""
        (expected,) = trials.expected.values
        atol = [4 * trials.expected.noise(0, index) for index in range(len(expected))]
        if outcome.kind != "wrong":
            return FailingGraph(trials, outcome, atol)
        pairs = list(zip(expected, torch.load(actual, weights_only=True), strict=True))
        errors = [compare(reference=wanted, actual=got) for wanted, got in pairs]
        if all(error.max_abs <= limit for error, limit in zip(errors, atol, strict=True)):
            atol = [error.max_abs / 2 for error in errors]
        worst, pair = min(zip(errors, pairs, strict=True), key=lambda item: item[0].sqnr)
        figures = f"SQNR {worst.sqnr:.1f} dB, largest error {worst.max_abs:.4g}."
        return FailingGraph(
            trials, Outcome("wrong", f"{outcome.message} {figures}"), atol, _worst(*pair)
        )

    def script(self, lower: str, model: str | None = None) -> str:
        quantized = any(map(is_quantization, self.trials.exported.graph.nodes))
        set_up = self.trials.lowering.backend.script_set_up
        return texts.script(set_up, lower, self.atol, quantized=quantized, model=model)


def _worst(expected: Tensor, actual: Tensor) -> tuple[Mismatch, ...]:
    if expected.shape != actual.shape or expected.is_complex():
        return ()
    wanted, got = as_real(expected).flatten(), as_real(actual).flatten()
    gap = (wanted - got).abs().nan_to_num(torch.inf)
    gap[torch.isclose(wanted, got, rtol=0, atol=0, equal_nan=True)] = 0
    return tuple(
        Mismatch(
            tuple(map(int, torch.unravel_index(at, expected.shape))),
            float(wanted[at]),
            float(got[at]),
        )
        for at in gap.argsort(descending=True, stable=True)[:MOST_LISTED]
        if gap[at] > 0
    )


def layers_of(program: ExportedProgram) -> list[Node]:
    return list(filter(is_layer, all_operators(program.graph_module)))


def bug_report(
    shown: FailingGraph, lower: str, culprit: Culprit, files: Mapping[str, str], scratch: Path
) -> str:
    """It describes the graph as Python if that fails too, and else the one in the files."""
    source = None
    if lower != texts.WITH_PICKLED_SETTINGS:
        source, shown = next(_as_python(shown, scratch), (None, shown))
    trials, layers = shown.trials, layers_of(shown.trials.exported)
    became = f"The layer became: {', '.join(culprit.lowered_to)}." * bool(culprit.lowered_to)
    is_simulated = trials.is_simulated and shown.outcome.kind != "lowering"
    device = f"It ran on {trials.target.device}." * bool(trials.target.device)
    found = texts.Finding(
        "Portable kernels" if lower == texts.PORTABLE else trials.lowering.backend.title,
        list(map(op_name, layers)),
        list(map(call_text, layers)),
        shown.outcome,
        shown.mismatches,
        list(filter(None, [SIMULATED * is_simulated, device, origin(culprit).strip(), became])),
        list(_right_alone(trials)),
        source and shown.script(lower, source),
        files,
    )
    return texts.bug_report(found)


def _as_python(shown: FailingGraph, scratch: Path) -> Iterator[tuple[str, FailingGraph]]:
    for source in inline.sources(shown.trials.exported):
        try:
            program = inline.program_of(source)
        except Exception:  # Drawn tensors may not suit it: indices, for example.
            continue
        trials = replace(shown.trials, exported=program, calls=[list(program.example_inputs[0])])
        try:
            outcome = trials.tried(partial(_run_and_keep, outputs=scratch / "inline.pt"))
        except EttapError:
            continue
        if outcome.kind == shown.outcome.kind:
            yield source, FailingGraph.of(trials, outcome, scratch / "inline.pt")


def _run_and_keep(trials: Trials, outputs: Path) -> Outcome:
    actual = trials.run(trials.program())
    torch.save(list(actual[0]), outputs)
    return trials.judged(actual)


def _right_alone(trials: Trials) -> Iterator[str]:
    def is_right(names: set[str]) -> bool:
        return trials(names) == Outcome("passed")

    try:
        units = delegable_units(trials)
        if units and is_right(set()):
            yield "The same graph on portable kernels, with nothing delegated."
        for unit in units[:MOST_LISTED] if len(units) > 1 else ():
            if is_right({node.name for node in unit}):
                ops = " + ".join(f"`{op_name(node)}`" for node in layers_in(unit) or unit)
                yield f"{ops} delegated alone, with the rest on portable kernels."
    except EttapError:  # It fails before any partitioner.
        return
