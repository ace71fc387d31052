"""What Arm would make of a half-precision program, and what apps would, seen from this machine."""

import platform
import re

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.runtime import Runtime
from torch import nn

import ettap
from tests.support.half_precision import faint, faint_under_a_bias, long_sum
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or torch.cpu.get_capabilities().get("avx512_fp16", False),
    reason="This processor may compute as Arm does.",
)


@pytest.mark.parametrize(
    ("case", "said"),
    [
        (long_sum, "^wide.* would overflow fp16.* down by a factor of 2\\."),
        (lambda: long_sum(150.0, as_convolution=True), "^wide.* down by a factor of 8\\."),
        (faint, "^quiet.* flushed to zero.* up by a factor of"),
        (faint_under_a_bias, "^quiet.* flushed to zero"),
    ],
)
def test_what_would_harm_the_outputs_on_arm_is_doubted(case, said):
    report = ettap.diagnose(*case(), check_fidelity=False)

    assert (report.verdict, report.culprits) == ("inconclusive", [])
    assert re.search(f"{said}.*`--device cortex-a76`", *report.doubts)


@pytest.mark.parametrize("case", [lambda: long_sum(0.0), lambda: faint(beside=100.0)])
def test_a_sum_that_fits_and_a_harmless_flush_are_not(case):
    assert_healthy(ettap.diagnose(*case(), check_fidelity=False))


def test_a_layer_that_is_kept_off_the_delegate_is_not():
    partitioner = ettap.ExcludingPartitioner(XnnpackPartitioner(), ettap.taps.modules("wide"))

    assert_healthy(ettap.diagnose(*long_sum(), partitioner=partitioner, check_fidelity=False))


@pytest.mark.parametrize("shift", [0.0, 0.1])
def test_a_fault_of_the_weight_cache_is_found_and_told_apart(shift):
    """Twice a weight has the same integers, by which alone the cache knows it."""
    if not hasattr(Runtime.get().backend_registry, "set_option"):
        pytest.skip("This runtime has no switch for it.")
    layers = [nn.Linear(8, 8, bias=False) for _ in range(2)]
    layers[1].weight.data = 2 * layers[0].weight.data + shift
    case = nn.Sequential(*layers).eval(), (torch.randn(4, 8),)

    report = ettap.diagnose(*case, quantize="dynamic_int8", check_fidelity=False)

    assert named(report) == ([] if shift else [("1", "backend")])
    assert ("weight_cache_enabled" in " ".join(report.notes)) == (not shift)
