"""What whole commands cost from an empty cache, beside the export script alone in the same round.

Usage: python -m benchmarks.commands [--rounds N] [resnet18] [minilm] [smollm2]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import exporters
from benchmarks.models import MODELS
from benchmarks.quiet import be_quiet

_SCRIPT = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from benchmarks.models import MODELS

exported = torch.export.export(*MODELS[{name!r}]())
edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
with open("model.pte", "wb") as file:
    edge.to_executorch().write_to_file(file)
"""
_IMPORTS = "import torch, executorch.exir, executorch.runtime"
_ETTAP = [sys.executable, "-m", "ettap", "diagnose"]


def prepared(name: str, folder: Path) -> tuple[list[str], list[str], list[str]]:
    """The export command, the flags of a first diagnosis, and those of one on other inputs."""
    if name == "smollm2":
        case = exporters.export_llm(folder, small=False)
        other = [*case.flags[:1], "Water boils at a temperature of", *case.flags[2:]]
        return [sys.executable, *case.command[1:]], case.flags, other
    (folder / "export.py").write_text(_SCRIPT.format(name=name))
    torch.save(tuple(x.flip(-1) for x in MODELS[name]()[1]), folder / "new.pt")
    return [sys.executable, "export.py"], [], ["--inputs", "new.pt"]


def one_round(
    folder: Path, command: list[str], flags: list[str], other: list[str]
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        variables = {"XDG_CACHE_HOME": cache, "PYTHONPATH": str(Path(__file__).parents[1])}
        variables["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))

        def seconds(*words: str) -> float:
            start = time.perf_counter()
            done = subprocess.run(
                words, cwd=folder, env=os.environ | variables, capture_output=True
            )
            assert done.returncode in (0, 3), (done.stdout + done.stderr).decode()[-3000:]
            return time.perf_counter() - start

        found = {"imports": seconds(sys.executable, "-c", _IMPORTS), "script": seconds(*command)}
        found["first diagnosis"] = seconds(*_ETTAP, *flags, "--", *command)
        (recording,) = Path(cache).rglob("*.ettap")
        found["further"] = seconds(*_ETTAP, str(recording), *flags)
        found["further, on other inputs"] = seconds(*_ETTAP, str(recording), *other)
        print(f"  The recording has {recording.stat().st_size / 2**20:.0f} MiB.", flush=True)
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "minilm"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    be_quiet()
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            case = prepared(name, folder := Path(scratch))
            rounds = [one_round(folder, *case) for _ in range(options.rounds)]
        for label in rounds[0]:
            line = f"{name:9} {label:25} {statistics.median(each[label] for each in rounds):6.1f} s"
            for peer in ("script", "imports"):
                ratios = [each[label] / each[peer] for each in rounds]
                middle = statistics.median(ratios)
                line += f"  {middle:5.2f} ({min(ratios):.2f}-{max(ratios):.2f}) of the {peer}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
