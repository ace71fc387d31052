"""A stand-in for an Arm processor: PTE INPUTS OUTPUT. For programs that are one fp16 linear layer.

XNNPACK's NEON kernels keep each sum in an fp16 register, and add one product at a time with a
fused multiply-add. Its x86 kernels sum in fp32.
"""

import sys
from pathlib import Path

import numpy
from executorch.exir._serialize._program import deserialize_pte_binary

pte, inputs, output = sys.argv[1:]
loaded = deserialize_pte_binary(Path(pte).read_bytes())
(plan,) = loaded.program.execution_plan
rows, terms = plan.values[plan.inputs[0]].val.sizes
x = numpy.fromfile(inputs, "float16").reshape(rows, terms)
(weight,) = (numpy.frombuffer(b, "float16").reshape(-1, terms) for b in loaded.named_data.buffers)

sums = numpy.zeros((rows, len(weight)), "float16")
for k in range(terms):
    sums = (sums + numpy.outer(x[:, k].astype(float), weight[:, k])).astype("float16")
for index in range(len(plan.outputs)):  # The tap is the output.
    sums.tofile(f"{output}-{index}.bin")
