"""Pretrained models on Core ML, in simulation.

Each is diagnosed as it is, and its MIL operators with taps are held against those without. Then a
fault is planted. `speed` times a loaded simulator beside the eager ResNet-50.
"""

import argparse
import time
import timeit
from collections import Counter
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules

import ettap
from benchmarks.faults import Fault, planted
from benchmarks.large_models import SETTINGS, Setting, distilgpt2
from benchmarks.models import MODELS
from benchmarks.quiet import be_quiet
from ettap.backends.coreml import CORE_ML
from ettap.errors import first_line
from ettap.lowering.lowering import Lowering


@torch.no_grad()
def dinov2_at_one_size() -> Setting:
    """Its position embeddings are resized beforehand."""
    setting = SETTINGS["dinov2"]()
    embeddings, size = setting.model.model.embeddings, setting.inputs[0].shape[-1]
    tokens = torch.zeros(
        1, 1 + (size // embeddings.patch_size) ** 2, embeddings.cls_token.shape[-1]
    )
    resized = embeddings.interpolate_pos_encoding(tokens, size, size)
    embeddings.position_embeddings = torch.nn.Parameter(resized.contiguous())
    return setting


def distilgpt2_with_its_own_cache() -> Setting:
    """The cache stays with ExecuTorch, since the converter fails on it as state."""
    setting = distilgpt2(is_dynamic=False)
    partitioner = CORE_ML.partitioner_for([setting.model])
    partitioner.take_over_mutable_buffer = False
    return replace(setting, options={"partitioner": partitioner})


CHOSEN = {
    "resnet50": SETTINGS["resnet50"],
    "minilm": lambda: Setting(*MODELS["minilm"](), Fault("model.encoder.layer.3.output.dense")),
    "whisper": SETTINGS["whisper"],
    "dinov2": dinov2_at_one_size,
    "distilgpt2": distilgpt2_with_its_own_cache,
}
UNCONVERTIBLE = {
    "dinov2-resizing": lambda: Setting(*MODELS["dinov2"](), Fault("")),
    "distilgpt2-state": lambda: distilgpt2(is_dynamic=False, blocks=2),
    "distilgpt2-dynamic": lambda: distilgpt2(blocks=1),
}
FAULT_SIZE = 0.03


def delegates_of(program: Any) -> list[Any]:
    graphs = (program.exported_program(method).graph_module for method in program.methods)
    return [module for graph in graphs for _, module, _ in get_lowered_submodules(graph)]


def as_it_is(setting: Setting) -> str:
    counts, emit = list[tuple[int, Counter[str]]](), Lowering.emitted

    def counting(self: Lowering, edge: Any) -> Any:
        payloads = list(map(CORE_ML.read_payload, delegates_of(program := emit(self, edge))))
        operators = Counter(name for payload in payloads for name in payload.operators())
        counts.append((sum(len(payload.outputs) for payload in payloads), operators))
        return program

    with mock.patch.object(Lowering, "emitted", counting):
        report = ettap.diagnose(setting.model, setting.inputs, backend="coreml", **setting.options)
    plain = min(range(len(counts)), key=lambda index: counts[index][0])
    (_, tapped), (_, untapped) = counts[plain - 1 : plain + 1]
    change = f"{dict(tapped - untapped)} more, {dict(untapped - tapped)} fewer"
    return f"{untapped.total()} MIL operators; with taps {change}\n{report}"


def as_it_fails(setting: Setting) -> str:
    """ExecuTorch alone, and then ettap."""
    with torch.no_grad():
        is_module = isinstance(setting.model, torch.nn.Module)
        program = torch.export.export(setting.model, setting.inputs) if is_module else setting.model
    try:
        to_edge_transform_and_lower(program, partitioner=[CORE_ML.partitioner_for([program])])
        alone = "it lowers"
    except Exception as error:
        alone = first_line(error)
    report = ettap.diagnose(setting.model, setting.inputs, backend="coreml")
    return f"without ettap: {alone}\n{report}"


def with_a_fault(setting: Setting) -> str:
    with planted(Fault(setting.fault.module, size=FAULT_SIZE), backend="coreml"):
        report = ettap.diagnose(
            setting.model,
            setting.inputs,
            backend="coreml",
            check_fidelity=False,
            repeat=1,
            **setting.options,
        )
    return f"planted in {setting.fault.module}; named {[c.module for c in report.culprits]}"


@torch.no_grad()
def speed() -> str:
    """The quickest of ten interleaved calls, and the range of the ten ratios."""
    model, inputs = MODELS["resnet50"]()
    lowering = Lowering(CORE_ML, [CORE_ML.partitioner(False)])
    (lowered,) = delegates_of(lowering.program({"forward": torch.export.export(model, inputs)}))
    simulator = CORE_ML.simulator(lowered.processed_bytes, bytes)
    ways = {
        "eager": lambda: model(*inputs),
        "simulated": lambda: simulator.run(inputs, watch=False),
        "with hazards watched": lambda: simulator.run(inputs, watch=True),
    }
    times = torch.tensor(
        [[timeit.timeit(way, number=1) for way in ways.values()] for _ in range(11)]
    )
    ratios, best = times[1:] / times[1:, :1], times[1:].amin(0)
    return "; ".join(
        f"{name} {best[i]:.3f} s, {best[i] / best[0]:.2f} times ({r.min():.2f} to {r.max():.2f})"
        for i, (name, r) in enumerate(zip(ways, ratios.T, strict=True))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*CHOSEN, *UNCONVERTIBLE, "speed"])
    options = parser.parse_args()
    be_quiet()
    torch.set_num_threads(1)
    for name in options.models:
        if name == "speed":
            print("ResNet-50:", speed(), flush=True)
            continue
        setting, works = (CHOSEN | UNCONVERTIBLE)[name](), (as_it_is, with_a_fault)
        for work in works if name in CHOSEN else (as_it_fails,):
            start, said = time.monotonic(), work(setting)
            print(f"{name}, {time.monotonic() - start:.0f} s: {said}\n", flush=True)


if __name__ == "__main__":
    main()
