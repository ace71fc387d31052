import pytest
import torch
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap import metrics
from tests.support import lossy
from tests.support.nets import Counter, Function, mlp
from tests.support.reports import named

pytestmark = pytest.mark.slow


def diagnose(*args, **options):
    return ettap.diagnose(*args, check_fidelity=False, **options)


def headline(report):
    return str(report).splitlines()[0]


def test_the_headline_says_both_things():
    healthy = diagnose(*mlp(), quantize="int8")
    with planted(Fault("last", size=0.3)):
        faulty = diagnose(*mlp(), quantize="int8")

    assert (healthy.verdict, faulty.verdict) == ("healthy", "faulty")
    assert "The backend is faithful; with quantization the outputs are at 3" in headline(healthy)
    assert "is not faithful" in headline(faulty)


def test_a_ruined_model_is_not_healthy_unless_the_user_says_so():
    model, inputs, options = lossy.boxes_and_scores()

    unasked = diagnose(model, inputs, **options)
    allowed = diagnose(model, inputs, **options, metric=metrics.sqnr, min_score=-5)

    assert (unasked.verdict, unasked.loss.is_faithful) == ("inconclusive", True)
    assert "Say what is good enough" in headline(unasked)
    assert allowed.verdict == "healthy"


@pytest.mark.parametrize(
    "case, module, cause, side",
    [
        (lossy.boxes_and_scores, "join", "shared_scale", "activations"),
        (lossy.clipped, "loud", "clipping", "activations"),
        (lossy.uneven_channels, "1", "channel_ranges", "activations"),
        (lossy.outlying_weights, "1", "outlier", "weights"),
    ],
)
def test_the_most_harmful_loss_comes_first_with_its_cause(case, module, cause, side, tmp_path):
    model, inputs, options = case()

    report = diagnose(model, inputs, **options, metric=metrics.sqnr, min_score=28)

    harm = report.quantization[0].harm
    assert (named(report), harm.cause) == ([(module, "quantization")], cause)
    assert getattr(harm, side) == pytest.approx(harm.sqnr, abs=1)
    assert harm.why in headline(report)
    report.to_json(tmp_path / "r.json")
    assert ettap.Report.load(tmp_path / "r.json").quantization[0].harm == harm


def test_a_large_local_error_that_does_no_harm_is_not_first():
    model, inputs, options = lossy.clipped(weight=1e-4)

    losses = diagnose(model, inputs, **options).quantization

    assert min(losses, key=lambda loss: loss.local_sqnr).module != losses[0].module


@pytest.mark.parametrize("scale, culprits", [(1000, [("norm", "precision")]), (10, [])])
def test_an_overflow_that_the_float_model_does_not_have(scale, culprits):
    def build():
        torch.manual_seed(0)
        norm = Function(lambda self, x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())
        return mlp(norm=norm)[0][2:]

    x = torch.randn(4, 16) * scale

    report = diagnose(build().half(), (x.half(),), reference=build())

    assert (named(report), report.loss.to) == (culprits, "half precision")
    assert report.verdict == ("faulty" if culprits else "healthy")


def test_evaluate_sees_labels_and_batches_of_any_size():
    (model, inputs), x = mlp(), torch.randn(10, 8)
    labels, seen = model(x).argmax(1), []

    def accuracy(run):
        seen.append(run(x))
        return (seen[-1].argmax(1) == labels).float().mean()

    assert diagnose(model, inputs, evaluate=accuracy, max_drop=0).outputs.score == 1
    with planted(Fault("last", size=-2)):
        report = diagnose(model, inputs, evaluate=accuracy, max_drop=0.05)

    torch.testing.assert_close(seen[:2], [model(x)] * 2)
    assert any("below the 0.95" in problem for problem in report.outputs.problems)


def test_state_carries_over_within_one_evaluation():
    x, seen = torch.randn(2, 4), []

    def evaluate(run):
        seen.append([run(x), run(x)])
        return 1

    diagnose(Counter(0), (x,), evaluate=evaluate)

    torch.testing.assert_close(*seen)
    assert not torch.equal(*seen[1])


def test_ready_made_metrics():
    one, other = torch.tensor([[2.0, 0], [0, 2]]), torch.tensor([[2.0, 0], [2, 0]])
    kl = nn.functional.kl_div(other.log_softmax(1), one.softmax(1), reduction="batchmean")

    assert (metrics.top1(one, other), metrics.top1({"a": one}, {"a": one})) == (0.5, 1)
    assert metrics.kl(one, other) == pytest.approx(-kl.item())
    assert metrics.cosine((one, one), (one, other)) == pytest.approx(0.5)
    assert metrics.sqnr(one, one * 1.1) == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_drop": 0.1}, "needs a metric"),
        ({"evaluate": 3}, "is a function"),
        ({"evaluate": len, "metric": metrics.kl}, "Leave out metric="),
        ({"metric": metrics.kl, "max_drop": 1, "min_score": 1}, "in place of min_score"),
        ({"metric": metrics.kl, "samples": iter([])}, "several times"),
        ({"evaluate": lambda run: 1 / 0}, "evaluate= failed: ZeroDivisionError"),
    ],
)
def test_criteria_that_cannot_be_used(options, message):
    with pytest.raises(ettap.EttapError, match=message):
        diagnose(*mlp(), **options)
