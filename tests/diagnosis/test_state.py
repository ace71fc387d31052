"""Models with a KV cache, over a prefill and several decode steps."""

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, schema
from torch.fx.passes.infra.pass_base import PassResult

import ettap
from benchmarks import llama
from benchmarks.faults import Fault, planted
from ettap.targets import expose
from tests.support.lowering import lower_tapped
from tests.support.nets import Counter
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.slow


def tiny_llama():
    return llama.llama(1), llama.calls(torch.randint(50, (1, 7)), decoded=2)


def test_executorchs_llama_with_its_custom_operators_is_healthy():
    report = ettap.diagnose(*tiny_llama(), **llama.OPTIONS)

    assert_healthy(report)
    assert (report.fidelity, report.calls) == ("bitwise", 3)
    assert {"update_cache", "custom_sdpa"} <= {op for row in report.rows for op in row.ops}


def test_a_cache_that_is_written_at_the_wrong_place_is_named_with_its_step():
    def always_at_the_start(module):
        write = next(node for node in module.graph.nodes if "update_cache" in str(node.target))
        write.update_arg(2, 0)
        module.recompile()
        return PassResult(module, True)

    config = ExecutorchBackendConfig(passes=[always_at_the_start])

    with planted(Fault("layers.0.feed_forward.w2")):
        report = ettap.diagnose(
            *tiny_llama(), **llama.OPTIONS, backend_config=config, check_fidelity=False
        )

    assert [(c.module, c.kind, c.call) for c in report.culprits] == [
        ("layers.0.attention", "pass", 1),
        ("layers.0.feed_forward.w2", "backend", 0),
    ]
    assert str(report).splitlines()[0].endswith("(call 1).")
    assert "update_cache" in report.culprits[0].ops


@pytest.fixture
def no_write_back(monkeypatch):
    """The program computes a buffer's update, and never stores it."""
    add_copies = expose._add_copies

    def spoiled(plan, copied):
        for step in plan.chains[0].instructions:
            call = step.instr_args
            if (
                isinstance(call, schema.KernelCall)
                and "copy_" in plan.operators[call.op_index].name
            ):
                call.args[1] = call.args[0]
        add_copies(plan, copied)

    monkeypatch.setattr(expose, "_add_copies", spoiled)


@pytest.mark.core
def test_a_stale_buffer_is_the_culprit_and_not_its_reader(no_write_back):
    model = torch.nn.Sequential()
    model.add_module("memory", Counter(0))

    report = ettap.diagnose(model.eval(), [(torch.randn(2, 4),)] * 3, check_fidelity=False)

    assert (named(report), report.culprits[0].call) == ([("memory", "kernel")], 1)
    assert "'memory.total', that is stale" in report.culprits[0].problem
    assert {row.status for row in report.rows} == {"ok"}


def test_a_stored_run_keeps_the_state(no_write_back, tmp_path):
    calls = [(torch.randn(2, 4),)] * 2
    program = lower_tapped(Counter(0), calls[0])
    with pytest.warns(ettap.EttapWarning):
        ettap.save_etrecord(program, tmp_path / "r", calls)

    ettap.run(program, calls, save_outputs=tmp_path / "run")

    assert "is stale" in ettap.analyze(tmp_path / "r", outputs=tmp_path / "run").culprits[0].problem
