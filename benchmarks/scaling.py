"""How ettap's own time and memory grow from 4 transformer blocks to 40.

Its own time is that of an unchecked diagnosis, less what export and ExecuTorch's lowering take.
Memory is that of the whole diagnosis, above what the idle process holds.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

import ettap
from benchmarks.meter import measured, warm_up
from ettap.lowering.lowering import Lowering

# The wrapper's own steps run inside the lowering, and are given back to ettap.
_TIMED = (
    (torch.export, "export", "upstream"),
    (Lowering, "program", "upstream"),
    (ettap.TappingPartitioner, "_survey", "wrapper"),
    (ettap.TappingPartitioner, "_tap", "wrapper"),
)


class Block(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> Any:
        h = self.first(x)
        x = x + (self.q(h) @ self.k(h).mT / 16).softmax(-1) @ self.v(h)
        return x + self.mlp(self.second(x))


def own_seconds(model: nn.Module) -> float:
    spent: Counter[str] = Counter()

    def timed(function: Callable[..., Any], account: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[account] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for owner, name, account in _TIMED:
            stack.enter_context(
                mock.patch.object(owner, name, timed(getattr(owner, name), account))
            )
        report = timed(ettap.diagnose, "all")(
            model, (torch.randn(1, 128, 256),), check_fidelity=False
        )
    assert report.verdict == "healthy"
    return spent["all"] - spent["upstream"] + spent["wrapper"]


def main() -> None:
    warm_up()
    figures = []
    for depth in (4, 40):
        torch.manual_seed(0)
        reading = measured(
            partial(own_seconds, nn.Sequential(*(Block() for _ in range(depth))).eval())
        )
        figures.append((reading.result, reading.peak - reading.idle))
        print(
            f"{depth:2} blocks: own time {reading.result:.2f} s of {reading.seconds:.1f} s; "
            f"memory {figures[-1][1]:.0f} MiB",
            flush=True,
        )
    time_growth, memory_growth = (deep / shallow for shallow, deep in zip(*figures, strict=True))
    print(f"Own time grows {time_growth:.1f}x, memory {memory_growth:.1f}x.")


if __name__ == "__main__":
    main()
