"""Small programs with known answers, by which an emulated core is tested before it is believed."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from ettap.backends import backend_named
from ettap.lowering.lowering import Lowering
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of

# The most error that passes, as a share of the signal. A broken kernel is off by about all of it.
_FAMILIES = {"fp32": 1e-4, "fp16": 0.02, "int8": 0.1, "dynamic_int8": 0.1, "8da4w": 0.1}


class _Kernels(nn.Module):
    """Each output comes from one kernel of XNNPACK's."""

    NAMES = ("linear", "linear of one row", "convolution", "depthwise", "pooling", "product", "sum")

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.of_one_row = nn.Linear(64, 24), nn.Linear(64, 24)
        self.convolution, self.depthwise = nn.Conv2d(16, 8, 3), nn.Conv2d(16, 16, 3, groups=16)

    def forward(self, rows: Tensor, row: Tensor, image: Tensor) -> tuple[Tensor, ...]:
        weighted = self.linear(rows), self.of_one_row(row), self.convolution(image)
        pooled = nn.functional.max_pool2d(image, 2)
        return *weighted, self.depthwise(image), pooled, rows * row, rows + row


@torch.no_grad()
def write_known_answers(folder: Path) -> None:
    """As `targets.emulator` reads them. The answers are PyTorch's."""
    backend = backend_named("xnnpack")
    assert backend.partitioner is not None
    for family, most_error in _FAMILIES.items():
        dtype = torch.float16 if family == "fp16" else torch.float32
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            shapes = (9, 64), (1, 64), (1, 16, 6, 6)
            inputs = tuple(torch.randn(shape, dtype=dtype) for shape in shapes)
            subject = exported_model(_Kernels().eval().to(dtype), inputs)
        if family in backend.quantizers:
            subject = quantized(subject, scheme_of(subject, family, backend))
        answers = [
            {"kernel": name, "dtype": x.numpy().dtype.name, "most_error": most_error}
            | {"values": x.flatten().tolist()}
            for name, x in zip(_Kernels.NAMES, subject.exported.module()(*inputs), strict=True)
        ]
        lowering = Lowering(backend, [backend.partitioner(subject.is_quantized)])
        (own := folder / family).mkdir(parents=True)
        (own / "model.pte").write_bytes(lowering.program({"forward": subject.exported}).buffer)
        (own / "answers.json").write_text(json.dumps(answers))
        call = ["ettap-calls 1 call"]
        for index, x in enumerate(inputs):
            x.numpy().tofile(own / f"{index}.bin")
            call += ["tensor", f"{index}.bin", *map(str, (x.dim(), *x.shape))]
        (own / "calls").write_text(" ".join(call))
