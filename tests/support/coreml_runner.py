"""A stand-in for a Mac: PTE INPUTS OUTPUT [OPERATOR]. It simulates, and spoils one MIL operator.

It tests how a report tells a runtime from the converter, and nothing of Apple's runtime.
"""

import sys
from pathlib import Path

import torch

from ettap.backends.coreml.simulator import OPERATORS
from ettap.targets.session import Session
from ettap.targets.target import Target

pte, inputs, output, spoiled = sys.argv[1:]
if right := OPERATORS.get(spoiled):
    OPERATORS[spoiled] = lambda x: 1.2 * right(x)

with Session(Path(pte), "forward", Target.of(None, None, True)) as session:
    shapes = (session.plan.values[index].val.sizes for index in session.plan.inputs)
    data = (bytearray(Path(path).read_bytes()) for path in inputs.split(","))
    call = [
        torch.frombuffer(d, dtype=torch.float32).view(s) for d, s in zip(data, shapes, strict=True)
    ]
    for index, value in enumerate(session.call([call])[0]):
        Path(f"{output}-{index}.bin").write_bytes(value.numpy().tobytes())
