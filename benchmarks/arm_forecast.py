"""In fp16 on XNNPACK: does the forecast on this machine agree with the emulated Cortex-A76?

The programs are the architectures of `false_alarms`, in its two halves. The truth is the untapped
program on that core, against the model in PyTorch; it is right from 30 dB on. Run `ettap setup arm`
first. A run resumes from RESULTS.

As they are, none of them comes to harm. With --faint, one seeded layer's weights are divided by a
power of two from 2⁴ to 2¹², and its result is multiplied by it, so that some do.
"""

import argparse
import random
import re
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.utils._pytree import tree_leaves

import ettap
from benchmarks import architectures, results
from benchmarks.false_alarms import HALVES, SETTINGS, Program, half_of
from benchmarks.operators import sqnr
from benchmarks.quiet import be_quiet
from ettap.model.exported import exported_model

CORE = "cortex-a76"
_FP16 = next(setting for setting in SETTINGS[0] if setting.precision == "fp16")


def _with_a_faint_layer(model: nn.Module, seed: str) -> None:
    draw = random.Random(seed)
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    if layers:
        layer, factor = draw.choice(layers), 2.0 ** draw.randint(4, 12)
        for parameter in layer.parameters():
            parameter /= factor
        layer.register_forward_hook(lambda _, inputs, result: result * factor)


@torch.no_grad()
def compared(architecture: str, is_faint: bool) -> results.Entry:
    model, inputs = Program(architecture, _FP16).model()
    if is_faint:
        _with_a_faint_layer(model, architecture)
    exported = exported_model(model, inputs).exported
    with tempfile.TemporaryDirectory() as folder:
        with ettap.capture() as captured:
            edge = to_edge_transform_and_lower(exported, partitioner=[_FP16.partitioner()])
            program = edge.to_executorch()
        captured.save(recording := Path(folder, "m.ettap"))
        here, there = (ettap.diagnose(recording, inputs, device=each) for each in (None, CORE))
    entry: results.Entry = {"here": here.verdict, "there": there.verdict, "report": str(there)}
    entry["forecast"] = next((doubt for doubt in here.doubts if CORE in doubt), "")
    if there.failure:
        return entry | {"truth": "crash"}
    actual = ettap.run(program, inputs, device=CORE)[-1]
    found = sqnr(tree_leaves(model(*inputs))[0], actual)
    return entry | {"truth": "right" if found >= _FP16.bar else "wrong", "sqnr": found}


def summarize(entries: dict[str, results.Entry]) -> None:
    def line(entry: results.Entry) -> tuple[str, ...]:
        here = "forecast" if entry.get("forecast") else entry.get("here", "died")
        return entry.get("truth", ""), here, entry.get("there", "")

    counts = Counter(map(line, entries.values()))
    rows = [[*key, count] for key, count in counts.most_common()]
    results.print_table([[f"Plainly on the {CORE}", "ettap here", "ettap there", ""], *rows])
    for name, entry in entries.items():
        if line(entry) != ("right", "healthy", "healthy"):
            said = entry.get("died") or entry["report"].partition("\n")[0]
            print(f"\n{name}: {line(entry)}, {entry.get('sqnr')} dB\n  {said[:300]}")
            print(f"  {entry.get('forecast', '')[:200]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("--half", choices=HALVES, required=True)
    parser.add_argument("--match", default="", metavar="REGEX")
    parser.add_argument("--faint", action="store_true")
    options = parser.parse_args()
    be_quiet()
    torch.set_num_threads(1)
    names = [name for name in architectures.ARCHITECTURES if half_of(name) == options.half]
    names = [name for name in names if re.search(options.match, name)]
    tool = "faint" if options.faint else CORE
    jobs = {(name, tool): partial(compared, name, options.faint) for name in names}
    results.fill(options.results, jobs, 600)
    entries = results.read(options.results)
    summarize({name: entries[name, tool] for name in names})


if __name__ == "__main__":
    main()
