import re

import pytest
import torch
from torch import nn

import ettap
from tests.support.nets import Function, Net, mlp

X = (torch.ones(4, 8),)


def exported():
    return torch.export.export(mlp()[0], X)


def with_a_constant(value):
    return torch.export.export(Function(lambda _, x, k: x * (2 if k == value else 3)), (*X, value))


@pytest.mark.parametrize(
    ("make", "inputs", "options", "message"),
    [
        (Net, (torch.ones(2, 3, 4, 4),), {}, "training mode: batch_norm in norm"),
        (lambda: mlp(drop=nn.Dropout())[0].train(), X, {}, "model.eval()"),
        (lambda: Function(lambda _, x: x if x.sum() > 0 else -x), X, {}, "does not export"),
        (lambda: mlp()[0], (torch.ones(4, 7),), {}, "shapes and dtypes"),
        (lambda: mlp()[0], None, {}, "without inputs"),
        (lambda: mlp()[0], X[0], {}, "is a tuple"),
        (lambda: mlp()[0], [X, (torch.ones(5, 8),)], {}, "in call 1 is torch.float32 [5, 8]"),
        (exported, (X[0].half(),), {}, "is torch.float16"),
        (exported, X + X, {}, "takes 1 input(s)"),
        (lambda: "absent.pt2", X, {}, "does not exist"),
        (lambda: __file__, X, {}, "is a Python script, and no model"),
        (lambda: 7, X, {}, "Cannot diagnose a int"),
        (exported, X, {"backend": "xnpack"}, "Choose from"),
        (exported, X, {"quantize": "int3"}, "offers: int8"),
        (exported, X, {"calibration": [X]}, "is for quantize="),
        (exported, X, {"min_score": 1}, "needs a metric"),
        (exported, X, {"metric": lambda a: a}, "metric(reference, actual)"),
        (exported, X, {"backend_config": "x"}, "is an executorch.exir.ExecutorchBackendConfig"),
        (exported, X, {"compile_config": "x"}, "is an executorch.exir.EdgeCompileConfig"),
        (exported, X, {"transform_passes": ["x"]}, "is a list of graph passes"),
        (exported, X, {"partitioner": "x"}, "Partitioner"),
        (exported, X, {"precision": "fp8"}, "fp32, fp16"),
        (lambda: with_a_constant(2), (*X, 3), {}, "exported with"),
        (lambda: with_a_constant("a"), (*X, "b"), {}, "exported with"),
        (exported, X, {"atol": -1}, "0 or more"),
        (exported, X, {"taps": ettap.taps.modules("frist")}, "nearest names are: first"),
    ],
)
def test_one_clear_message(make, inputs, options, message):
    with pytest.raises(ettap.EttapError, match=re.escape(message)):
        ettap.diagnose(make(), inputs, check_fidelity=False, **options)
