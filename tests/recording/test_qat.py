"""The float model behind quantization-aware training, and behind a converted copy."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import disable_fake_quant, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import ettap
from ettap.backends.xnnpack import quantizer
from tests.support.lowering import lower
from tests.support.nets import mlp


def network():
    torch.manual_seed(0)
    layers = OrderedDict(conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), relu=nn.ReLU())
    layers |= {"flat": nn.Flatten(), "drop": nn.Dropout(0.1), "head": nn.Linear(16, 4)}
    return nn.Sequential(layers), 2 + 3 * torch.randn(16, 3, 4, 4)


@pytest.mark.slow
@pytest.mark.parametrize("kept", [lambda model: model, copy.deepcopy], ids=["itself", "a copy"])
def test_the_reference_has_the_trained_weights_and_statistics(kept):
    model, x = network()
    with ettap.capture() as captured:
        graph = torch.export.export(model, (x,)).module()
        prepared = kept(prepare_qat_pt2e(graph, quantizer(is_qat=True)))
        optimizer = torch.optim.SGD(prepared.parameters(), 0.02)
        for _ in range(10):
            optimizer.zero_grad()
            (prepared(x) - 1).square().mean().backward()
            optimizer.step()
        unrounded = move_exported_model_to_eval(copy.deepcopy(prepared)).apply(disable_fake_quant)
        lower(converted := move_exported_model_to_eval(convert_pt2e(kept(prepared))), (x,))

    report = ettap.diagnose(captured, (x,))

    assert report.verdict == "healthy", report
    assert report.loss.sqnr == pytest.approx(
        ettap.metrics.sqnr(unrounded(x), converted(x)), abs=0.5
    )
    assert {each.module for each in report.quantization} >= {"conv", "head"}, report


@pytest.mark.parametrize("prepare", [prepare_pt2e, prepare_qat_pt2e])
def test_ranges_that_are_too_narrow_show_in_a_converted_copy(prepare):
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False)).eval(), torch.randn(4, 8)
    with ettap.capture() as captured:
        graph = torch.export.export(model, (x,)).module()
        prepared = prepare(graph, quantizer(is_qat=prepare is prepare_qat_pt2e))
        prepared(x / 100)
        lower(convert_pt2e(copy.deepcopy(prepared)), (x,))

    report = ettap.diagnose(captured, (x,))

    assert report.verdict != "healthy" and report.loss.sqnr < 3, report


@pytest.mark.parametrize("tunes_its_observers", [False, True])
def test_no_mix_is_searched_for_unless_the_exported_scales_come_out_again(tunes_its_observers):
    model, inputs = mlp()
    with ettap.capture() as captured:
        graph = torch.export.export(model, inputs).module()
        (prepared := prepare_pt2e(graph, quantizer()))(*inputs)
        if tunes_its_observers:
            prepared.activation_post_process_0(inputs[0] * 9)
        lower(convert_pt2e(prepared), inputs)

    fix = ettap.fix(captured, metric=ettap.metrics.sqnr, min_score=80)

    assert (fix.verified, bool(fix.curve)) == (not tunes_its_observers,) * 2
    assert ("other scales than the export has" in str(fix)) == tunes_its_observers
