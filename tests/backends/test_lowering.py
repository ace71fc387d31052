"""Every backend's real partitioner, quantizer and payload."""

import pytest

import ettap
from benchmarks.models import MODELS
from tests.support.backends import assert_tapped_truthfully, available, lower_twice, runs_here
from tests.support.nets import mlp, residual, transformer_block

pytestmark = pytest.mark.backends
slow = pytest.mark.models

MAKERS = {"residual": residual, "transformer": transformer_block, **MODELS}
QUICK = {("coreml", None), ("qnn", None), ("qnn", "int8"), ("openvino", None), ("openvino", "int8")}


def cases():
    for backend in ("xnnpack", "qnn", "openvino", "coreml", "vulkan"):
        for recipe in (None, "int8"):
            for model in ("residual", "transformer", "resnet18", "mobilenetv2"):
                is_small = model in ("residual", "transformer")
                is_quick = is_small and (
                    (backend, recipe) in QUICK or (backend, model) == ("vulkan", "residual")
                )
                if backend != "xnnpack" or is_small:
                    yield pytest.param(backend, model, recipe, marks=[] if is_quick else [slow])


@pytest.mark.parametrize(
    ("name", "model", "recipe"),
    [*cases(), pytest.param("vulkan", "transformer", "int8_weights", marks=slow)],
)
def test_default_taps_keep_partitions_and_operators(name, model, recipe):
    backend, (module, inputs) = available(name), MAKERS[model]()
    if (name, model, recipe) == ("openvino", "transformer", "int8"):
        recipe = "int8_transformer"

    plain, tapped = lower_twice(backend, module, inputs, recipe)

    assert_tapped_truthfully(backend, plain, tapped, inputs)


@pytest.mark.parametrize("name", ["coreml", "vulkan"])
def test_without_a_runtime_the_way_out_is_named(name):
    if runs_here(available(name)):
        pytest.skip("it runs here")

    with pytest.raises(ettap.EttapError, match="runner"):
        ettap.diagnose(*mlp(), backend=name, simulate=False)
