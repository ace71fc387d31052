"""Taps for a program that is lowered already."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import ettap
from tests.support.lowering import compute_operators, rows, same_bits
from tests.support.nets import Function, net

pytestmark = pytest.mark.core


def test_each_method_gets_taps_and_keeps_its_delegates(tmp_path):
    # One layer on both sides of a portable operator, so that two delegates share its weights.
    twice = Function(
        lambda self, x: self.proj(self.proj(x).tanh().erf()).sigmoid(), proj=nn.Linear(4, 4)
    )
    models = {"forward": (twice, (torch.randn(2, 4),)), "image": net()}
    edge = to_edge_transform_and_lower(
        {name: torch.export.export(*pair) for name, pair in models.items()},
        partitioner=[XnnpackPartitioner()],
        constant_methods={"version": 7},
    )

    tapped = ettap.tap(edge, ettap.taps.modules("left"), method="image").to_executorch()

    plain = edge.to_executorch()
    assert compute_operators(tapped) == compute_operators(plain)
    assert ettap.run(tapped, (), method="version") == [7]
    for method, ops in {
        "forward": "linear tanh erf linear sigmoid",
        "image": "convolution convolution",
    }.items():
        inputs = models[method][1]
        table = rows(tapped, inputs, tmp_path, method)
        assert list(table.op) == ops.split()
        assert table.gap.min() > 90
        assert same_bits(
            *(ettap.run(program, inputs, method=method) for program in (tapped, plain))
        )


def test_only_an_edge_program_can_be_tapped():
    with pytest.raises(ettap.EttapError, match="EdgeProgramManager"):
        ettap.tap(torch.export.export(*net()))


@pytest.mark.slow
def test_what_the_llm_exporter_lowered():
    from executorch.extension.llm.export.builder import LLMEdgeManager

    from benchmarks import llama

    calls = llama.calls(torch.randint(50, (1, 5)), decoded=1)
    exporter = LLMEdgeManager(
        llama.llama(1),
        "tiny",
        max_seq_len=llama.CONTEXT,
        use_kv_cache=True,
        example_inputs=calls[0],
        enable_dynamic_shape=True,
    )
    edge = exporter.export().to_edge_transform_and_lower([XnnpackPartitioner()]).edge_manager

    tapped = ettap.run(ettap.tap(edge).to_executorch(), calls, taps_as_outputs=True)

    assert all(map(same_bits, tapped, ettap.run(edge.to_executorch(), calls)))
    assert sum("linear" in name for name in tapped[1].taps) == 8
