"""What Qualcomm's exporters add to a lowering: an integer interface, shards, and one context."""

import pytest
import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ettap
from benchmarks.faults import Fault, planted
from ettap.backends.qnn import QNN
from ettap.conformance.probes import language_probe
from ettap.lowering.lowering import Lowering
from ettap.passes.graph.nodes import is_quantization
from tests.recording.test_inputs import tokenizer
from tests.support.backends import available
from tests.support.language import Model
from tests.support.nets import mlp
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.backends


@pytest.fixture(autouse=True)
def sdk():
    available("qnn")


def quantized(model, inputs):
    graph = torch.export.export(model, inputs).module()
    (prepared := prepare_pt2e(graph, QNN.quantizers["16a8w"]()))(*inputs)
    return convert_pt2e(prepared)


def lowered(variant, programs):
    edge = variant.lower(programs, [variant.partitioner(True)], None, None)
    QNN.before_emitting(edge.exported_program(next(iter(programs))))
    return edge.to_executorch(variant.backend_config())


def test_shards_are_healthy_until_a_fault_is_planted_behind_their_border():
    model, calls = language_probe("blocks")

    def diagnosed():
        with ettap.capture() as captured:
            program = torch.export.export(quantized(model.eval(), inputs), inputs)
            made = lowered(QNN.variants["shards"], {"forward": program})
        assert len(made.executorch_program.execution_plan[0].delegates) == 2
        return ettap.diagnose(captured, shipped=made.buffer)

    (inputs,) = calls["forward"]
    healthy = diagnosed()
    with planted(Fault("layers.1.branch.1", size=0.3), backend="qnn"):
        faulty = diagnosed()

    assert_healthy(healthy)
    assert healthy.fidelity == "bitwise"
    assert named(faulty) == [("layers.1.branch.1", "backend")]


def test_a_fix_for_one_method_is_given_to_all_that_share_its_context():
    model, (x,) = mlp(middle=torch.nn.Linear(16, 16), again=torch.nn.Tanh())
    given = {"prefill": x, "decode": x[:1]}
    programs = {name: torch.export.export(model, (rows,)) for name, rows in given.items()}

    class OnlyInDecode(Fault):
        def plant(self, program):
            if program.graph.output_node().args[0][-1].meta["val"].shape[-2] == 1:
                super().plant(program)

    with planted(OnlyInDecode("middle", size=0.3), backend="qnn"):
        with ettap.capture() as captured:
            Lowering(QNN, [QNN.partitioner(False)]).program(programs)
        fix = ettap.fix(captured)

    assert [culprit.method for culprit in fix.before.culprits] == ["decode"]
    assert (fix.verified, fix.program.methods) == (True, {"prefill", "decode"}), fix


def test_a_cache_that_is_read_with_another_scale_than_it_was_written_with_is_a_fault():
    from executorch.backends.qualcomm._passes import TagQuantIO

    def tagged(node):
        is_cache = node.name.startswith("caches") or any(user.op == "output" for user in node.users)
        return torch.uint16 if is_cache else None

    model, variant = Model(blocks=1), QNN.variants["quantized inputs and outputs"]
    graph = quantized(model, inputs := model.example(4, 16))
    (keys,) = (node for node in graph.graph.nodes if node.name == "caches_0")
    (quantize,) = filter(is_quantization, keys.users)
    for node in (quantize, *quantize.users):
        node.update_arg(1, 2 * node.args[1])
    graph.recompile()
    with ettap.capture() as captured:
        programs = {"forward": torch.export.export(graph, inputs)}
        edge = QNN.lower(
            programs, [QNN.partitioner(True)], None, None, lambda: [TagQuantIO(tagged)]
        )
        edge.to_executorch(variant.backend_config())

    report = ettap.diagnose(captured, prompt="w3 w20", tokenizer=tokenizer(), new_tokens=2)

    assert (report.verdict, report.causes[0].kind) == ("faulty", "cache_scales")
    assert "'caches_0'" in report.causes[0].message
