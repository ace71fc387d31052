"""Score against size on a pretrained model: `fix` under several budgets, beside int8 and float.

Usage: python -m benchmarks.budgets [MODEL]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch

import ettap
from benchmarks.quiet import be_quiet
from benchmarks.recovery import CALIBRATION, TASKS
from ettap.options import is_calibrated

SHARES = (0.02, 0.1, 0.25, 0.5)
"""Of the way from the size in int8 to that in float."""


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="mobilenetv3", choices=list(TASKS))
    be_quiet()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    task = TASKS[parser.parse_args().model]()
    calibration, rest = task.data[:CALIBRATION], task.data[CALIBRATION:]
    samples, unseen = rest[: task.samples], [(x,) for x in rest[task.samples :].split(1)]
    quantized = {
        "quantize": task.recipe,
        "calibration": calibration if is_calibrated(task.recipe) else None,
    }

    def show(name: str, fix: Any) -> int:
        pairs = zip(unseen, ettap.run(fix.program, unseen), strict=True)
        score = sum(task.metric(task.model(*call), got[0]) for call, got in pairs) / len(unseen)
        size, milliseconds = len(fix.program.buffer), fix.cost_after.seconds * 1000
        print(
            f"{name}: {size / 2**20:.2f} MiB, {score:.3f} on {len(unseen)} unseen samples, "
            f"{milliseconds:.2f} ms; {fix.after.verdict}, {fix.recipe}",
            flush=True,
        )
        return size

    small = show(task.recipe, ettap.fix(task.model, (samples[:1],), **quantized))
    large = show("float", ettap.fix(task.model, (samples[:1],)))
    with tempfile.TemporaryDirectory() as folder:
        options = {"samples": samples, "metric": task.metric, "journal": Path(folder, "journal")}
        for share in SHARES:
            budget = int(small + share * (large - small))
            fix = ettap.fix(task.model, (samples[:1],), max_size=budget, **quantized, **options)
            assert show(f"within {budget / 2**20:.2f} MiB", fix) <= budget


if __name__ == "__main__":
    main()
