"""Arm's TOSA reference model as a simulator. It is native code that aborts, so it runs apart."""

import math
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ettap._files import scratch
from ettap._processes import Process
from ettap.backends.arm.tosa_graph import blocks_of, listed, operator_names
from ettap.backends.base import Interior
from ettap.errors import NotSimulatedError, RunError

_RUN = """
import pathlib, pickle, sys, tosa_reference_model
file = pathlib.Path(sys.argv[1])
outputs, status = tosa_reference_model.run(*pickle.loads(file.read_bytes()))
file.write_bytes(pickle.dumps(([output.tobytes() for output in outputs], status.name)))
"""
_NOT_COVERED = {
    "CUSTOM": "TOSA's custom operators",
    "DIM": "dynamic shapes in TOSA",
    "VARIABLE": "buffers that a TOSA graph holds itself",
    "VARIABLE_READ": "buffers that a TOSA graph holds itself",
}
_FAILURES = {
    "TOSA_ERROR": "The graph is not valid TOSA",
    "TOSA_UNPREDICTABLE": "TOSA leaves the result open for these inputs",
}
# NumPy lacks these types. The reference model takes their bits.
_AS_BITS = {
    torch.bfloat16: torch.uint16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
}
_LOG_LINES = 4


class ReferenceModel:
    """A TOSA graph, loaded in Arm's reference model.

    Tensors go in and out as their memory, which is all that Arm's runtimes copy.
    """

    def __init__(self, graph: bytes) -> None:
        self._graph, blocks = graph, blocks_of(graph)
        for op in (op for block in blocks for op in listed(block, "Operators")):
            if what := _NOT_COVERED.get(operator_names()[op.Op()]):
                raise NotSimulatedError(what)
        shapes = {item.Name(): listed(item, "Shape") for item in listed(blocks[0], "Tensors")}
        if any(size < 0 for shape in shapes.values() for size in shape):
            raise NotSimulatedError(_NOT_COVERED["DIM"])
        self._shapes = [shapes[name] for name in listed(blocks[0], "Inputs")]
        self.input_count = len(self._shapes)

    def reset(self) -> None:
        """It has no state."""

    def run(self, inputs: Sequence[Tensor], *, watch: bool) -> list[tuple[bytes, Interior | None]]:
        arrays = list(map(_memory, inputs, self._shapes))
        with scratch() as folder:
            (file := folder / "values").write_bytes(pickle.dumps((self._graph, arrays)))
            streams: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with Process([sys.executable, "-P", "-c", _RUN, str(file)], **streams) as process:
                log = process.communicate()[0].decode(errors="replace")
            said = " ".join(" ".join(log.strip().splitlines()[-_LOG_LINES:]).split())
            if process.returncode:
                raise NotSimulatedError(f"this graph, on which TOSA's own model gives up ({said})")
            outputs, status = pickle.loads(file.read_bytes())
        if status in _FAILURES:
            raise RunError(f"{_FAILURES[status]}. The reference model said: {said}")
        return [(output, None) for output in outputs]


def _memory(tensor: Tensor, shape: Sequence[int]) -> Any:
    if tensor.numel() != math.prod(shape):
        raise RunError(f"A delegate takes {list(shape)}, and is given {list(tensor.shape)}.")
    flat = tensor.detach().as_strided([tensor.numel()], [1])
    return flat.view(_AS_BITS.get(tensor.dtype, tensor.dtype)).reshape(shape).numpy()
