"""Vulkan. The tests that run need a library with its runtime in ETTAP_RUNTIME_LIBRARIES."""

import pytest
import torch
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.backends import backend_named
from ettap.eager.interpreter import Interpreter, evaluate
from ettap.etrecord.describe import describe
from ettap.judge.status import prove
from ettap.lowering.lowering import Lowering
from ettap.measure.run import measure
from ettap.passes.graph.nodes import first_input, is_dequantize, is_quantize, op_name
from ettap.targets.trace import Trace, TracedCall
from tests.support.backends import lower_twice, runs_here
from tests.support.lowering import compute_operators
from tests.support.nets import Function, mlp, residual
from tests.support.reports import named

pytestmark = pytest.mark.backends
VULKAN = backend_named("vulkan")


@pytest.fixture
def runtime():
    if not runs_here(VULKAN):
        pytest.skip("ETTAP_RUNTIME_LIBRARIES names no build of Vulkan's runtime")


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(32) + 0.5)

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def language_block():
    """Both rotary embeddings, as the backend's own patterns spell them."""
    from executorch.backends.vulkan import patterns

    def forward(self, x, angles):
        h = self.norm(x)
        q, k = (f(h).view(1, 4, 2, 16) for f in (self.q, self.k))
        twice = torch.cat([angles, angles], -1)  # Its shader reads only the first half.
        q, k = self.halves(q, k, twice.cos(), twice.sin())
        q, k = self.pairs(q * 2, k * 2, angles.cos(), angles.sin())
        return self.out((q * k).view(1, 4, 32))

    layers = {name: nn.Linear(32, 32) for name in ("q", "k", "out")}
    layers |= {"halves": patterns.HfRotaryEmbeddingPattern(), "norm": RmsNorm()}
    layers |= {"pairs": patterns.RotaryEmbeddingPattern()}
    return Function(forward, **layers), (torch.randn(1, 4, 32), torch.randn(4, 8))


def test_taps_leave_rotary_embeddings_and_rms_norm_whole():
    plain, tapped = map(compute_operators, lower_twice(VULKAN, *language_block()))

    fused = [name for names in plain for name in names if "rotary" in name or "rms" in name]
    assert (len(fused), tapped) == (3, plain)


@pytest.mark.core
def test_lowering_leaves_the_given_program_its_constants():
    model = Function(lambda self, x: x + self.offsets[:, :4])
    model.register_buffer("offsets", torch.arange(8.0)[None], persistent=False)
    program = torch.export.export(model, (torch.ones(1, 4),))

    Lowering(VULKAN, [VULKAN.partitioner(False)]).program({"forward": program})

    assert list(program.constants) == ["offsets"]


def test_a_tap_that_splits_a_kernel_is_pointed_out(runtime):
    taps = ettap.taps.everything() & ettap.taps.modules("halves")

    report = ettap.diagnose(*language_block(), backend="vulkan", taps=taps)

    assert "drops 1 et_vk.apply_rotary_emb_hf" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("make", "recipe", "module"),
    [(language_block, None, "k"), (residual, None, "first.0"), (mlp, "int8", "last")],
)
def test_healthy_and_then_a_fault_named(runtime, make, recipe, module):
    model, inputs = make()

    healthy = ettap.diagnose(model, inputs, backend="vulkan", quantize=recipe)
    with planted(Fault(module, size=0.1 if recipe else 0.01), backend="vulkan"):
        faulty = ettap.diagnose(model, inputs, backend="vulkan", quantize=recipe, repeat=1)

    assert (healthy.verdict, healthy.fidelity, healthy.notes) == ("healthy", "bitwise", [])
    assert named(faulty) == [(module, "backend")]


def test_check_backend(runtime):
    assert {result.status for result in ettap.testing.check_backend("vulkan")} == {"passed"}


def at_fault(program, inputs, step):
    """The stretches that are blamed if the delegate computes each node by `step`."""
    record = describe(program, "forward")
    graph = Interpreter(record.reference)
    values = dict(zip(graph.inputs, inputs, strict=True))
    stored = record.reference.state_dict | record.reference.constants
    for spec, node in zip(
        record.reference.graph_signature.input_specs, record.reference.graph.nodes, strict=False
    ):
        values.setdefault(node, stored.get(spec.target))
    with torch.no_grad():
        for node in graph.operators:
            values[node] = step(node, values)
        observed = {name for _, _, name in record.manifest.observed()}
        taps = {node.name: value for node, value in values.items() if node.name in observed}
        measured = measure(record, Trace([TracedCall(list(inputs), taps)]))
    return [finding.measurement.suspect.ops for finding in prove(measured.run).culprits]


@pytest.mark.parametrize(("error", "blamed"), [(2**-11, 0), (2**-7, 2)])
def test_a_sine_may_be_as_far_off_as_the_specification_allows(error, blamed):
    model, inputs = Function(lambda self, x: (x.sin(), x.cos())), (torch.linspace(-3, 3, 257),)
    partitioner = ettap.TappingPartitioner(VULKAN.partitioner(False))
    program = Lowering(VULKAN, [partitioner]).program(
        {"forward": torch.export.export(model, inputs)}
    )

    found = at_fault(program, inputs, lambda node, values: evaluate(node, values) + error)

    assert len(found) == blamed


@pytest.mark.parametrize(("gain", "blamed"), [(1.0, []), (1.002, ["tanh"])])
def test_pairs_that_no_integer_kernel_needs_are_dropped(gain, blamed):
    """As FoldQDQPass does. The inputs go past the calibration, where a pair would clamp them."""
    model, (x,) = mlp()
    _, program = lower_twice(VULKAN, model, (x,), "int8")

    def step(node, values):
        held = first_input(node) if is_dequantize(node) else None
        if held and is_quantize(held) and op_name(first_input(held)) not in ("addmm", "linear"):
            return values[first_input(held)]
        if op_name(node) in ("addmm", "linear"):  # An integer kernel reads the rounded value.
            pairs = (n for n in node.all_input_nodes if is_dequantize(n))
            values = values | {pair: evaluate(pair, values) for pair in pairs}
        return evaluate(node, values) * (gain if op_name(node) == "tanh" else 1)

    assert [ops[0] for ops in at_fault(program, (1.5 * x,), step)] == blamed
