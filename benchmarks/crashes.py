"""The builds for a crash in each layer in turn. `python -m benchmarks.crashes --help`"""

import argparse
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

import ettap
from benchmarks import peers
from benchmarks.faults import backend_details
from ettap.passes.graph.nodes import is_call, module_of
from ettap.passes.graph.stretches import is_layer

WAYS = ("named", "unnamed", "load")


def crashing(module: str, how: str) -> AbstractContextManager[Any]:
    """XNNPACK raises on a partition that has this module, or makes one that does not load."""
    details = backend_details("xnnpack")
    preprocess = details.preprocess

    def spoiled(program: ExportedProgram, specs: Any) -> Any:
        layers = filter(is_layer, filter(is_call, program.graph.nodes))
        names = [
            node.name
            for node in layers
            if "nn_module_stack" in node.meta and module_of(node) == module
        ]
        if not names:
            return preprocess(program, specs)
        if how == "load":
            return replace(preprocess(program, specs), processed_bytes=bytes(64))
        raise ValueError(f"Cannot compile {names[0] if how == 'named' else 'this'}.")

    return mock.patch.object(details, "preprocess", spoiled)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.act, self.gate = nn.BatchNorm2d(4), nn.ReLU(), nn.Sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.left(x))) + self.gate(self.right(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", nargs="*", type=int, default=[1, 3, 8], help="six layers each")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--every", type=int, default=1, help="plant it only in every n-th layer")
    options = parser.parse_args()
    for blocks in options.blocks:
        model = nn.Sequential(*(_Block() for _ in range(blocks))).eval()
        inputs = (torch.randn(1, 4, 6, 6),)
        exported = torch.export.export(model, inputs)
        modules = list(map(module_of, filter(is_call, exported.graph.nodes)))[:: options.every]
        for how in options.ways:
            counts, right = Counter[tuple[int, int]](), 0
            for module in modules:
                with crashing(module, how), torch.no_grad():
                    report = ettap.diagnose(exported, inputs)
                    counts[report.builds, peers.builds_of_bisection(exported, inputs, "fp32")] += 1
                right += [culprit.module for culprit in report.culprits] == [module]
            said = ", ".join(f"{a} against {b} ({n} times)" for (a, b), n in sorted(counts.items()))
            print(f"{blocks} blocks, {how}: {right} of {len(modules)} right; {said}", flush=True)


if __name__ == "__main__":
    main()
