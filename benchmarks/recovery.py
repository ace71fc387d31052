"""How `fix` gives pretrained models their accuracy back, beside three simpler ways.

Usage: python -m benchmarks.recovery [MODEL ...]
"""

import argparse
import bisect
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import ettap
from benchmarks.models import FirstOutput, photos
from benchmarks.quiet import be_quiet
from ettap import metrics
from ettap.backends import backend_named
from ettap.fixing import quantization_fix
from ettap.fixing.layout import PrecisionConfig
from ettap.fixing.precision_search import PrecisionSearch
from ettap.options import is_calibrated
from ettap.search.journal import Journal

CALIBRATION, SAMPLES, UNSEEN = 16, 120, 200
TIMED_TRIALS = 2


@dataclass(frozen=True)
class Task:
    model: nn.Module
    data: Tensor
    metric: Callable[[Any, Any], float]
    least: float
    recipe: str = "int8"
    samples: int = SAMPLES


def crops(size: int) -> Tensor:
    """Of two photographs, at seeded places and scales."""
    whole, found = photos(512), []
    for index in range(CALIBRATION + SAMPLES + UNSEEN):
        side = int(torch.randint(160, 512, ()))
        top, left = torch.randint(512 - side + 1, [2]).tolist()
        part = whole[None, index % 2, :, top : top + side, left : left + side]
        found.append(nn.functional.interpolate(part, size, mode="area"))
    return torch.cat(found).contiguous()


def windows(name: str, length: int) -> Tensor:
    """Of the Python language reference, which comes with the interpreter."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    words = [
        word for text in topics.values() for word in text.split() if word.strip(".,").isalpha()
    ]
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(name)(" ".join(words[:30_000]))["input_ids"]
    )
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows))[: CALIBRATION + SAMPLES + UNSEEN]]


def _timm(name: str, size: int) -> Task:
    import timm

    return Task(timm.create_model(name, pretrained=True).eval(), crops(size), metrics.top1, 0.9)


def _minilm() -> Task:
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = FirstOutput(AutoModel.from_pretrained(name, add_pooling_layer=False)).eval()
    return Task(model, windows(name, 16), metrics.cosine, 0.99)


def _distilgpt2() -> Task:
    """Its projections are made the linear layers that they are."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name := "distilbert/distilgpt2", use_cache=False)
    for path, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":
            linear = nn.Linear(*layer.weight.shape)
            linear.weight.data, linear.bias = layer.weight.data.T.contiguous(), layer.bias
            model.set_submodule(path, linear)
    return Task(FirstOutput(model).eval(), windows(name, 16), metrics.kl, -0.1, "8da4w", 30)


TASKS: dict[str, Callable[[], Task]] = {
    "mobilenetv3": lambda: _timm("mobilenetv3_small_100.lamb_in1k", 160),
    "efficientnet": lambda: _timm("efficientnet_b0.ra_in1k", 96),
    "minilm": _minilm,
    "distilgpt2": _distilgpt2,
}


def baselines(search: Any, report: ettap.Report) -> dict[str, int]:
    """Each leaves layers in float in its own order, until the search's own test is passed.

    They are scored by ettap's simulation, which spares them a quantization for each candidate.
    """
    layout, bench = search._layout, search._bench
    bench.journal = Journal(None, "", 0)
    layers, local = list(layout.layers), dict[str, float]()
    for loss in report.quantization:
        for module in loss.modules:
            local[module] = min(local.get(module, loss.local_sqnr), loss.local_sqnr)
    alone = (layout.sites(PrecisionConfig(frozenset(layers) - {layer})) for layer in layers)
    harms = dict(zip(layers, (sum(bench.harms(sites)) for sites in alone), strict=True))
    orders = {
        "local error": sorted(layers, key=lambda layer: local.get(layout.layers[layer], 999)),
        "sensitivity": sorted(layers, key=lambda layer: -harms[layer]),
        "prefix": layers,
    }

    def size(order: list[str]) -> int:
        def point(count: int) -> Any:
            return search._point(PrecisionConfig(frozenset(order[:count])))

        count = bisect.bisect_left(
            range(len(order)), True, key=lambda n: search._passes(point(n))[0]
        )
        return int(point(count).size)

    return {name: size(order) for name, order in orders.items()}


def one_trial(task: Task, module: str, calibration: Tensor, samples: Tensor) -> float:
    """Seconds for one step of a sweep with torchao alone: quantize without a layer, and score."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model = copy.deepcopy(task.model)
    if task.recipe == "int8":
        model = torch.export.export(model, (samples[:1],)).module()
    start = time.monotonic()
    if task.recipe == "int8":
        quantizer = backend_named("xnnpack").quantizers["int8"]()
        model = prepare_pt2e(model, ettap.ExcludingQuantizer(quantizer, ettap.taps.modules(module)))
        for sample in calibration.split(1):
            model(sample)
        model = convert_pt2e(model)
    else:
        config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
        quantize_(
            model, config, lambda layer, name: isinstance(layer, nn.Linear) and name != module
        )
    for sample in samples.split(1):
        model(sample)
    return time.monotonic() - start


@torch.no_grad()
def measured(task: Task) -> None:
    calibration, rest = task.data[:CALIBRATION], task.data[CALIBRATION:]
    samples, unseen = rest[: task.samples], rest[task.samples :][: UNSEEN * task.samples // SAMPLES]
    searches, start, times = [], time.monotonic(), {}

    def progress(step: str) -> None:
        times.setdefault(step, time.monotonic() - start)
        print(f"  {time.monotonic() - start:4.0f} s  {step}", flush=True)

    with mock.patch.object(
        quantization_fix,
        "PrecisionSearch",
        lambda *given: searches.append(PrecisionSearch(*given)) or searches[-1],
    ):
        fix = ettap.fix(
            task.model,
            (samples[:1],),
            quantize=task.recipe,
            calibration=calibration if is_calibrated(task.recipe) else None,
            samples=samples,
            metric=task.metric,
            min_score=task.least,
            progress=progress,
        )
    whole = time.monotonic() - start
    print(fix, flush=True)
    if not searches or not fix.verified:
        return
    calls = [(sample,) for sample in unseen.split(1)]
    pairs = zip(calls, ettap.run(fix.program, calls), strict=True)
    score = sum(task.metric(task.model(*call), got[0]) for call, got in pairs) / len(calls)
    print(f"On {len(calls)} further samples the lowered program scores {score:.4g}.")
    costs = {
        "float": fix.cost_float,
        "quantized": fix.cost_before,
        "fixed": fix.cost_after,
    }
    for name, cost in costs.items():
        print(f"{name}: {cost.size / 2**20:.2f} MiB, {cost.seconds * 1000:.2f} ms")

    search = searches[0]
    search._bench.progress, modules = str, list(filter(None, search._layout.layers.values()))
    sizes = {"ettap": search._point(search.chosen).size, **baselines(search, fix.before)}
    print("Weights in MiB:", {name: round(size / 2**20, 2) for name, size in sizes.items()})
    seen = samples[: 2 * len(samples) // 3]
    trial = min(one_trial(task, module, calibration, seen) for module in modules[:TIMED_TRIALS])
    sweep = trial * len(search._layout.layers)
    began = min(at for step, at in times.items() if step.startswith("Trying each weight"))
    own = times["Quantizing with the chosen mix"] - began
    print(
        f"A sweep: {len(search._layout.layers)} trials of {trial:.1f} s. The search: {own:.0f} s, "
        f"{own / sweep:.2f} of that. All of fix: {whole:.0f} s, {whole / sweep:.2f}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    options = parser.parse_args()
    be_quiet()
    torch.set_num_threads(1)
    for name in options.models:
        print(name, flush=True)
        torch.manual_seed(0)
        measured(TASKS[name]())


if __name__ == "__main__":
    main()
