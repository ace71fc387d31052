"""What is no layer's fault."""

import copy
import re
from importlib.metadata import version

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import _pytree as pytree

import ettap
from benchmarks.faults import Fault, planted
from ettap.noise.bounds import explain
from ettap.targets import session
from tests.support.lowering import quantized
from tests.support.nets import Counter, Function, mlp, net
from tests.support.random_graphs import RandomGraph, lower_plainly, random_graphs, random_inputs
from tests.support.reports import assert_healthy, is_doubted_only_for_arm, named
from tests.support.zoo import Zoo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("overlapped")]


def diagnose(*args, **options):
    return ettap.diagnose(*args, check_fidelity=False, **options)


@settings(max_examples=10)
@given(
    model=random_graphs(),
    precision=st.sampled_from(["fp32", "fp16", "int8"]),
    scale=st.sampled_from([1e-3, 1, 30]),
)
def test_healthy_random_graphs(model, precision, scale):
    dtype = torch.float16 if precision == "fp16" else torch.float32
    inputs = tuple((x * scale).to(dtype) for x in random_inputs())

    model.to(dtype)
    lower_plainly(quantized(model, inputs) if precision == "int8" else model, inputs)

    report = diagnose(model, inputs, quantize="int8" if precision == "int8" else None)

    is_finite = all(out.isfinite().all() for out in pytree.tree_leaves(model(*inputs)))
    may_be_flushed = precision == "fp16" and scale < 0.01 and is_doubted_only_for_arm(report)
    assert report.verdict == ("healthy" if is_finite and not may_be_flushed else "inconclusive")


def test_a_quantized_value_and_its_copy_are_one_tap():
    model = RandomGraph([("conv", (0,)), ("clone", (2,)), ("add", (2, 1)), ("mul", (3, 4))], [])

    assert_healthy(ettap.diagnose(model.eval(), random_inputs(), quantize="int8"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_healthy_transformer_layer(dtype):
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)

    assert_healthy(diagnose(layer.to(dtype).eval(), (torch.randn(1, 6, 32).to(dtype),)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_many_operators_at_many_scales(dtype):
    calls = [((torch.randn(2, 4, 12, 16) * scale).to(dtype),) for scale in (1e-3, 0.1, 1, 8)]

    report = diagnose(Zoo().to(dtype).eval(), calls)

    if dtype == torch.float16 and report.doubts:  # Arm would flush what `floor` is given.
        assert is_doubted_only_for_arm(report) and "its floor" in report.doubts[0]
    else:
        assert_healthy(report)


def test_the_tail_of_a_softmax_may_be_cut_off():
    assert_healthy(diagnose(nn.Softmax(1).eval(), (torch.linspace(-110, 0, 4000)[None],)))


def test_exp_may_overflow_a_little_early_if_nothing_comes_of_it():
    model = Function(lambda self, x: x.exp().clamp(max=3))

    assert_healthy(diagnose(model, (torch.linspace(88, 89, 64),)))


def test_a_rounding_is_explained_even_where_the_shakes_cancel():
    """As in a dead channel, whose result is its bias: that is moved one way, the sum the other."""
    reference = torch.full((1000,), 0.97)
    perturbed = reference * (1 + 1e-5)
    perturbed[0] = reference[0]
    actual = reference.clone()
    actual[0] += 2e-7

    found = explain(
        lambda: iter([[perturbed, perturbed]]),
        reference=reference,
        actual=actual,
        float_type=torch.float32,
    )

    assert found.unexplained is None


@pytest.mark.parametrize(("spread", "culprits"), [(1, []), (1e-2, [("", "precision")])])
def test_cancellation_is_never_the_backends_fault(spread, culprits):
    """PyTorch's own sum is no better. Past 2% of the signal, the float type is to blame."""
    proj = nn.Linear(512, 8, bias=False)
    proj.weight.data -= proj.weight.data.mean(1, keepdim=True)

    report = diagnose(proj.eval(), (1e4 + torch.randn(4, 512) * spread,))

    assert (report.verdict, named(report)) == ("faulty" if culprits else "healthy", culprits)
    assert report.rows[0].local_sqnr < 60


def test_a_near_tie_in_argmax_and_floor():
    def forward(self, x):
        scores = self.proj(x)
        return scores.argmax(1), scores.floor()

    proj = nn.Linear(1024, 16, bias=False)
    # Every row holds the same numbers in another order, and they add up to 3.
    row = torch.rand(1024)
    proj.weight.data = torch.stack([row[torch.randperm(1024)] * 3 / row.sum() for _ in range(16)])

    report = diagnose(
        Function(forward, proj=proj), (torch.arange(1.0, 33)[:, None].repeat(1, 1024),)
    )

    assert_healthy(report)
    assert report.outputs.sqnr < 60


def attention(self, x, keep):
    scores = self.query(x) @ x.transpose(0, 1)
    return self.out(torch.softmax(scores.masked_fill(~keep, -torch.inf), -1) @ x)


@pytest.mark.quick
def test_a_masks_infinity_is_no_fault_and_hides_none():
    model = Function(attention, query=nn.Linear(8, 8), out=nn.Linear(8, 8))
    inputs = (torch.randn(5, 8), torch.ones(5, 5).tril().bool())

    assert_healthy(diagnose(model, inputs))
    with planted(Fault("out")):
        assert named(diagnose(model, inputs)) == [("out", "backend")]


def test_an_overflow_that_pytorch_makes_too_is_told_of_but_blamed_on_no_one():
    model, (x,) = mlp(boost=Function(lambda self, x: (x * 300) * (x * 3000)))

    report = diagnose(model.half(), (x.half(),))

    assert (report.verdict, report.culprits) == ("inconclusive", [])
    assert "PyTorch itself overflows fp16 on these inputs, first in boost" in report.doubts[0]


def test_little_headroom_is_shown():
    model, (x,) = mlp(boost=Function(lambda self, x: torch.sigmoid(x * 40000)))

    report = diagnose(model.half(), (x.half(),))

    assert_healthy(report)
    row = next(row for row in report.rows if row.headroom)
    assert row.headroom == pytest.approx(
        65504 / 40000 / model[:2](x.half()).abs().max().item(), 0.01
    )
    assert re.search(r"boost \(its mul at .*\) is near an fp16 overflow", " ".join(report.notes))


def test_random_numbers():
    report = ettap.diagnose(*mlp(noise=Function(lambda self, x: x + torch.rand(4, 16))))

    assert (report.verdict, report.culprits, report.fidelity) == ("inconclusive", [], "unchecked")
    assert [cause.kind for cause in report.causes] == ["nondeterminism"]
    assert "noise draws random numbers" in str(report)


def test_a_runtime_whose_results_differ_from_run_to_run(monkeypatch):
    run_job, runs = session.run_job, []

    def unsteady(job, folder, **options):
        runs.append(results := run_job(job, folder, **options))
        if len(runs) == 3:  # The first is of the untapped program.
            moved = results[0].values[2]().nextafter(torch.tensor(9.0))
            results[0].values[2] = lambda: moved
        return results

    monkeypatch.setattr(session, "run_job", unsteady)

    report = ettap.diagnose(*mlp())

    assert (report.verdict, report.culprits) == ("inconclusive", [])
    assert "differ from run to run, first in act" in report.causes[0].message


@pytest.mark.core
def test_an_input_in_the_wrong_layout():
    model, (x,) = net()

    report = diagnose(torch.export.export(model, (x,)), (x.to(memory_format=torch.channels_last),))

    assert report.culprits == []
    assert "is not in the memory layout" in str(report)
    # The Python API converts the input from executorch 1.6 on; before, it misreads it.
    assert report.verdict == ("faulty" if version("executorch") < "1.6" else "healthy")


def test_channels_last_that_was_exported_so():
    model, (x,) = net()

    assert_healthy(diagnose(model, (x.to(memory_format=torch.channels_last),)))


def test_a_mutable_buffer_whose_initial_value_is_not_in_the_program():
    calls = [(torch.randn(2, 4),), (torch.randn(2, 4),)]

    report = diagnose(Counter(1), calls)

    assert (report.verdict, named(report)) == ("faulty", [("", "kernel")])
    assert "'total' is not in the program" in report.causes[0].message
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
    assert_healthy(diagnose(Counter(1), calls, backend_config=config))


def test_a_clean_run_on_made_up_inputs_is_inconclusive():
    model = Function(lambda self, ids, x: self.table(ids) * x, table=nn.Embedding(9, 4))
    exported = torch.export.export(model, (torch.tensor([3, 8]), torch.randn(2, 4)))
    assert_healthy(diagnose(exported))
    exported.example_inputs = None

    report = diagnose(exported)

    assert (report.verdict, report.culprits) == ("inconclusive", [])
    assert "made up" in report.doubts[0]


def test_keyword_inputs_nested_outputs_and_other_sizes():
    class Model(nn.Linear):
        def forward(self, x, *, gain):
            return {"y": super().forward(x) * gain, "parts": (x.relu(), None)}

    report = diagnose(
        Model(4, 4).eval(),
        [(torch.randn(3, 4),), (torch.randn(7, 4),)],
        kwargs={"gain": torch.rand(4)},
        dynamic_shapes={"x": {0: torch.export.Dim("batch", max=8)}, "gain": None},
        metric=lambda reference, actual: len(actual["y"]),
    )

    assert_healthy(report)
    assert report.outputs.score == 3


def test_the_users_model_inputs_and_random_state_stay_as_they_were():
    def forward(self, x):
        return self.counter(x.mul_(2))

    model, x = Function(forward, counter=Counter(0)), torch.randn(2, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))

    assert_healthy(ettap.diagnose(model, (x,)))

    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, atol=0, rtol=0
    )


def test_nothing_delegated_is_told_of():
    report = diagnose(Function(lambda self, x: x.erf()), (torch.randn(4),))

    assert "Nothing was delegated" in str(report)
    assert [row.computed_by for row in report.rows] == ["portable"]


@pytest.mark.parametrize(
    "settings", [{}, {"kernel_size": 3}, {"stride": 2}, {"padding": 1}, {"groups": 2}], ids=str
)
def test_dynamic_scales_of_a_convolution_are_by_image_or_by_pixel(settings):
    model = nn.Sequential(nn.Conv2d(8, 8, **{"kernel_size": 1} | settings)).eval()
    x = torch.randn(2, 8, 6, 6) * torch.logspace(-1, 0.5, 12).view(2, 1, 6, 1)

    report = diagnose(model, (x,), quantize="dynamic_int8")

    assert_healthy(report)
    assert report.rows[0].local_sqnr > 60
