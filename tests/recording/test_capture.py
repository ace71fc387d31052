import copy
import sys
from unittest import mock

import pytest
import torch
from executorch.backends.xnnpack.operators import node_visitor
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, to_edge
from executorch.exir import to_edge_transform_and_lower as imported_before
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

import ettap
from benchmarks.faults import Fault, planted
from ettap import _upstream
from ettap.recording import exports
from ettap.recording.hooks import undecorated
from tests.support import wrong_cases
from tests.support.lowering import lower, quantized, tapping
from tests.support.nets import Counter, Function, mlp

pytestmark = [pytest.mark.core, pytest.mark.slow]


def modules(report):
    return [culprit.module for culprit in report.culprits]


def at_once(model, inputs):
    exported = torch.export.export(model, inputs)
    return imported_before(exported, partitioner=[XnnpackPartitioner()]).to_executorch()


def step_by_step(model, inputs):
    edge = to_edge(torch.export.export(model, inputs)).transform([ExportPass()])
    return edge.to_backend(XnnpackPartitioner()).transform([]).to_executorch()


def by_the_function(model, inputs):
    edge = to_edge(torch.export.export(model, inputs)).exported_program()
    return _upstream.edge_manager(to_backend(edge, XnnpackPartitioner())).to_executorch()


def by_a_recipe(model, inputs):
    from executorch.export import export

    return export(model, [inputs], fp32_recipe()).get_executorch_program_manager()


def fp32_recipe(name="FP32"):
    from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType
    from executorch.export import ExportRecipe

    return ExportRecipe.get_recipe(XNNPackRecipeType[name])


class Swap(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        swapped = ops.edge.aten.sigmoid.default if op == ops.edge.aten.tanh.default else op
        return super().call_operator(swapped, args, kwargs, meta)


@pytest.mark.parametrize("flow", [at_once, step_by_step, by_a_recipe])
def test_a_flow_is_watched_unchanged_and_its_own_build_is_the_untapped_one(flow):
    model, inputs = mlp()
    with ettap.capture() as captured:
        program = flow(model, inputs)

    report = ettap.diagnose(captured)

    assert captured.programs == [program]
    assert program.buffer == flow(model, inputs).buffer
    assert (report.verdict, report.fidelity, report.builds) == ("healthy", "bitwise", 1)
    assert "export's examples" in report.notes[0]


def test_delegates_that_were_made_out_of_sight_are_opened_again():
    model, inputs = wrong_cases.dropped_argument()
    wrong_cases.skip_unless_wrong(model, inputs)
    with ettap.capture() as captured:
        by_the_function(model, inputs)

    assert modules(ettap.diagnose(captured, inputs)) == ["bad"]


def test_all_is_restored_even_after_an_error():
    def state():
        functions = (torch.export.export, to_edge, EdgeProgramManager.to_backend, quantize_)
        inner = list(map(undecorated, functions))
        own = [(f.__code__, f.__kwdefaults__, dict(vars(f))) for f in inner]
        classes = portable_lib.ExecuTorchModule, portable_lib.ExecuTorchMethod
        return own, [dict(vars(each)) for each in classes], list(sys.meta_path)

    before = state()
    with pytest.raises(KeyError), ettap.capture() as captured:
        assert state() != before
        with pytest.raises(ettap.EttapError, match="Leave its `with` block"):
            ettap.diagnose(captured)
        raise KeyError

    assert state() == before
    with pytest.raises(ettap.EttapError, match="Nothing was lowered"):
        ettap.diagnose(captured)


def test_captures_nest_and_hear_nothing_of_ettaps_own_lowerings():
    model, inputs = mlp()
    with ettap.capture() as outer:
        assert ettap.diagnose(model, inputs).verdict == "healthy"
        with ettap.capture() as inner:
            program = at_once(model, inputs)

    assert outer.programs == inner.programs == [program]


def test_trouble_in_watching_never_reaches_the_export(monkeypatch):
    monkeypatch.setattr(exports, "kept_program", lambda program: 1 / 0)

    with ettap.capture() as captured:
        assert at_once(*mlp()).buffer

    with pytest.raises(ettap.EttapError, match=r"could not follow.*ZeroDivisionError"):
        ettap.diagnose(captured)


def test_a_patch_that_was_in_place_only_while_lowering_is_replayed():
    with ettap.capture() as captured, planted(Fault("last", size=0.2)):
        at_once(*mlp())

    report = ettap.diagnose(captured)

    assert (modules(report), report.fidelity) == (["last"], "bitwise")


def test_a_fault_that_only_the_users_build_has_is_not_missed():
    visitors = node_visitor._node_visitor_dict
    swapped = mock.patch.dict(visitors, {"aten.tanh.default": visitors["aten.sigmoid.default"]})
    target = mock.patch.object(visitors["aten.sigmoid.default"], "target", "aten.tanh.default")
    with ettap.capture() as captured, swapped, target:
        at_once(*mlp())

    report = ettap.diagnose(captured)

    assert (report.verdict, report.fidelity) == ("faulty", "changed")
    assert ettap.ablate(captured, workers=1).verdict == "faulty"


def test_the_users_passes_are_checked_before_and_after_partitioning():
    model, inputs = mlp()
    with ettap.capture() as captured:
        lower(model, inputs, transform_passes=[Swap()])
        to_edge(torch.export.export(model, inputs)).to_executorch(
            ExecutorchBackendConfig(passes=[Swap()])
        )

    with pytest.raises(ettap.EttapError, match=r"(?s)--lowering N.*1\. Seq.*2\. .*no partitioner"):
        ettap.diagnose(captured)
    reports = [ettap.diagnose(captured, lowering=number) for number in (1, 2)]

    assert [(c.kind, c.module) for r in reports for c in r.culprits] == [("pass", "act")] * 2


@pytest.mark.parametrize(
    "example, is_dummy",
    [
        (torch.zeros(1, 4, dtype=torch.long), True),
        (torch.tensor([[20, 21, 22, 23]]), True),
        (torch.tensor([[1, 5, 2, 0]]), True),
        (torch.tensor([[1, 45, 7, 30]]), False),
    ],
)
def test_dummy_tokens_get_a_call_with_random_ones(example, is_dummy):
    with ettap.capture() as captured:
        lower(nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 4)).eval(), (example,))

    report = ettap.diagnose(captured)

    assert report.verdict == "healthy"
    assert any("with random values" in note for note in report.notes) == is_dummy


def test_zeros_get_a_random_call_and_hide_no_fault():
    model, (x,) = mlp()
    with ettap.capture() as healthy:
        lower(model, (torch.zeros_like(x),))
    with planted(Fault("first")):
        with ettap.capture() as faulty:
            lower(model, (torch.zeros_like(x),))
        assert modules(ettap.diagnose(faulty)) == ["first"]

    report = ettap.diagnose(healthy)

    assert (report.verdict, "is all 0" in report.notes[-1]) == ("healthy", True)
    assert ettap.diagnose(healthy, (x,)).verdict == "healthy"


def test_calls_of_the_runtime_are_the_inputs_and_later_changes_do_not_matter():
    model, x = Counter(0), torch.zeros(2, 4)
    with ettap.capture() as captured:
        program = lower(model, (x,))
        method = Runtime.get().load_program(program.buffer).load_method("forward")
        method.execute([x.normal_()])
        portable_lib._load_for_executorch_from_buffer(program.buffer).forward([x.normal_()])
        model(x)
        x.fill_(torch.nan)
        model.half()

    report = ettap.diagnose(captured)

    assert (report.verdict, report.calls, report.fidelity) == ("healthy", 2, "bitwise")


def test_weights_that_were_overwritten_later_are_refused():
    model, inputs = mlp()
    with ettap.capture() as captured:
        lower(model, inputs)
    model.first.weight.data.mul_(2)

    with pytest.raises(ettap.EttapError, match="changed in place"):
        ettap.diagnose(captured)


@pytest.mark.quick
def test_the_float_model_of_pt2e_is_the_reference():
    model, inputs = mlp()
    with ettap.capture() as captured:
        lower(quantized(model, inputs), inputs)

    report = ettap.diagnose(captured)

    assert report.verdict == "healthy"
    assert {"first", "last"} <= {loss.module for loss in report.quantization}


def test_torchao_with_two_partitioners_has_a_reference_and_a_fix():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)).eval()
    inputs, config = (torch.randn(2, 32),), Int8DynamicActivationIntxWeightConfig
    with planted(Fault("2", "scale", 0.3)):
        with ettap.capture() as captured:
            quantize_(model, config(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
            again = torch.export.export(model, inputs).module()
            dynamic = XnnpackPartitioner(config_precisions=ConfigPrecisionType.DYNAMIC_QUANT)
            lower(again, inputs, [dynamic, XnnpackPartitioner()])
        fix = ettap.fix(captured)

    assert (fix.verified, fix.modules) == (True, ("2",)), fix
    assert all(10 < loss.local_sqnr < 40 for loss in fix.after.quantization[:2])


def test_a_strict_export_that_loses_nodes_is_not_paired_with_the_wrong_ones():
    def forward(self, x):
        h = self.proj(x)
        h[:, :8], (h * 2)[:, 8:16]  # Dead, and dropped by lowering.
        return h[:, 16:24].sin() * h[:, 24:].cos()

    model, inputs = Function(forward, proj=nn.Linear(32, 32)), (torch.randn(2, 32),)
    with ettap.capture() as captured:
        quantize_(
            model,
            Int8DynamicActivationIntxWeightConfig(
                weight_granularity=PerGroup(32), weight_dtype=torch.int4
            ),
        )
        lower(torch.export.export(model, inputs, strict=True).module(), inputs)

    first, *others = ettap.diagnose(captured).quantization

    assert first.module == "proj"
    assert others and all(loss.local_sqnr > 80 for loss in others)


def test_a_lowering_that_raises_is_a_crash_with_a_culprit_and_a_fix():
    with ettap.capture() as captured, pytest.raises(Exception, match="ChannelsLast"):
        lower(*wrong_cases.fails_to_lower())

    fix = ettap.fix(captured)

    assert (fix.before.failure.stage, modules(fix.before)) == ("lowering", ["bad"])
    assert fix.verified and fix.program.buffer


def test_a_crash_before_any_partitioner_names_its_layer():
    model, inputs = mlp(middle=Function(lambda self, x: x - x.median()))
    with ettap.capture() as captured, pytest.raises(Exception, match="median"):
        step_by_step(model, inputs)

    assert modules(ettap.diagnose(captured)) == ["middle"]


def test_methods_are_judged_and_mended_each_with_its_own_partitioner():
    (first, inputs), second = mlp(), Function(lambda self, x: self.own(x), own=nn.Linear(3, 3))
    programs = {
        "encode": torch.export.export(first, inputs),
        "decode": torch.export.export(second, (torch.zeros(2, 3),)),
        "plain": torch.export.export(copy.deepcopy(second), (torch.randn(1, 3),)),
    }
    partitioners = {"encode": [tapping()], "decode": [XnnpackPartitioner()]}
    x = torch.randn(2, 3)
    with planted(Fault("own")):
        with ettap.capture() as captured:
            imported_before(programs, None, partitioners, {"size": 3}).to_executorch()
        fix = ettap.fix(captured, (x,))

    assert [(c.method, c.module) for c in fix.before.culprits] == [("decode", "own")]
    assert fix.verified, fix
    assert (fix.program.methods, fix.program.config_methods) == (set(programs), {"size"})
    torch.testing.assert_close(ettap.run(fix.program, (x,), method="decode")[0], second(x))


def test_a_recipe_is_an_option():
    model, inputs = mlp()
    with planted(Fault("last")):
        assert modules(ettap.diagnose(model, inputs, recipe=fp32_recipe())) == ["last"]

    report = ettap.diagnose(model, inputs, recipe=fp32_recipe("PT2E_INT8_STATIC_PER_CHANNEL"))

    assert (report.verdict, report.builds, bool(report.quantization)) == ("healthy", 1, True)


def test_what_the_export_decided_is_refused_and_tap_points_here():
    model, inputs = mlp()
    with ettap.capture() as captured:
        edge = imported_before(torch.export.export(model, inputs), None, [XnnpackPartitioner()])
        edge.to_executorch()

    for options in ({"quantize": "int8"}, {"backend": "coreml"}, {"method": "other"}):
        with pytest.raises(ettap.EttapError, match=r"Leave|No method"):
            ettap.diagnose(captured, **options)
    with pytest.raises(ettap.EttapError, match=r"already rewritten.*ettap diagnose -- python"):
        ettap.tap(edge)
