"""Overflows that hide behind each other are all mended in one round."""

import pytest
import torch
from torch import nn

import ettap
from ettap import metrics
from ettap.fixing import backend_fix
from tests.support import lossy
from tests.support.nets import Function

pytestmark = pytest.mark.backends


class Norm(nn.Module):
    def __init__(self, divisor=1):
        super().__init__()
        self.divisor = divisor

    def forward(self, x):
        x = x / self.divisor if self.divisor > 1 else x
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Blocks(nn.Module):
    """The mask is past fp16's range too, and does no harm. Nor does the last norm."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(Norm() for _ in range(3))
        self.fcs = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.last = Norm()

    def forward(self, x, keep):
        mask = torch.where(keep > 0, torch.tensor(0.0), torch.finfo(torch.float32).min)
        for norm, fc in zip(self.norms, self.fcs, strict=True):
            x = x + 300 * (fc(norm(x)) + mask).softmax(-1)
        return self.last(x / 1000)


def blocks():
    return Blocks().eval(), (torch.randn(1, 4, 16) * 1000, (torch.arange(16) < 12).float())


@pytest.mark.parametrize(("backend", "field"), [("coreml", "in_fp32"), ("qnn", "modules")])
def test_repeated_norms_take_one_further_diagnosis(backend, field):
    (model, inputs), steps = blocks(), []

    fix = ettap.fix(model, inputs, backend=backend, progress=steps.append)

    assert (fix.verified, getattr(fix, field)) == (True, ("norms.0", "norms.1", "norms.2")), fix
    assert [step for step in steps if step.endswith("Lowering with taps")][1:] == [
        f"Round 1 of at most 8, with {len(fix.before.culprits)} culprit(s) left; best so far: "
        f"{fix.before.outputs.sqnr:.1f} dB. Lowering with taps"
    ]
    assert fix.after.outputs.sqnr > 50 and fix.cost_after.seconds is None
    assert (fix.cost_after.delegated == fix.cost_before.delegated) == (backend == "coreml")
    for scaling in fix.scalings:
        model.get_submodule(scaling.module).divisor = scaling.factor
    assert [scaling.degree for scaling in fix.scalings] == [0] * 3
    assert ettap.diagnose(model, inputs, backend=backend).verdict == "healthy"


def test_a_region_without_a_module_of_its_own():
    def forward(self, x):
        return self.fc(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    model = Function(forward, fc=nn.Linear(16, 16))

    fix = ettap.fix(model, (torch.randn(4, 16) * 1000,), backend="coreml")

    assert fix.verified and "fc" not in fix.in_fp32, fix
    assert [(each.operator, each.degree) for each in fix.scalings] == [("pow", -1)]


def test_a_search_that_runs_out_of_rounds_says_so_and_gives_no_code(monkeypatch):
    monkeypatch.setattr(backend_fix, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(backend_fix, "overflow_regions", lambda *_: [])

    fix = ettap.fix(*blocks(), backend="qnn")

    assert (fix.verified, fix.code) == (False, "")
    assert "Why it stopped: It makes at most 1 rounds" in str(fix) and "import" not in str(fix)


def test_per_channel_weights_on_qnn():
    ettap.stock_quantizer("8a8w", backend="qnn")  # It sets the SDK up.
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_8a8w, is_linear_per_channel=False)
    options = {"backend": "qnn", "metric": metrics.sqnr, "min_score": 25}

    fix = ettap.fix(*lossy.one_loud_channel(), quantize=quantizer, **options)

    assert (fix.verified, fix.recipe.per_channel, fix.in_float) == (True, True, ()), fix
    assert fix.cost_float.size > 0 and "latency" not in str(fix)
