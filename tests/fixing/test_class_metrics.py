"""top1, kl and cosine on outputs that are not a row of logits."""

import pytest
import torch
from torch import nn

import ettap
from ettap import metrics
from ettap._upstream import pytree
from ettap.measure.scoring import score_by
from ettap.model.criteria import Criteria

LOGITS = torch.tensor([2.5, -1.5, 0.5, -3.0])
FLIPPED = torch.tensor([1.5, 1.0, 0.7, -2.0])
IDS, OTHER_IDS = torch.tensor([3, 1, 4, 2]), torch.tensor([3, 2, 4, 2])


@pytest.mark.parametrize(
    ("reference", "actual"),
    [
        (LOGITS[:, None], FLIPPED[:, None]),
        (LOGITS[:, None].sigmoid(), FLIPPED[:, None].sigmoid()),
        (LOGITS.view(1, 1, 2, 2), FLIPPED.view(1, 1, 2, 2)),
        (LOGITS > 0, FLIPPED > 0),
        (IDS, OTHER_IDS),
        (IDS[None], OTHER_IDS[None]),
        (IDS[:, None].float(), OTHER_IDS[:, None].float()),
        (nn.functional.one_hot(IDS, 99), nn.functional.one_hot(OTHER_IDS, 99)),
    ],
    ids=["logit", "probability", "map", "bool", "ids", "tokens", "float ids", "one-hot"],
)
def test_top1_counts_the_one_prediction_in_four_that_differs(reference, actual):
    assert (metrics.top1(reference, actual), metrics.top1(reference, reference)) == (0.75, 1)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_kl_of_one_value_is_that_of_two_coins(last):
    coins = (torch.distributions.Bernoulli(logits=x) for x in (LOGITS, FLIPPED))
    wanted = -torch.distributions.kl_divergence(*coins).mean().item()
    reference, actual = last(LOGITS[:, None]), last(FLIPPED[:, None])

    assert metrics.kl(reference, actual) == pytest.approx(wanted, rel=1e-4)
    assert metrics.kl(reference, reference) == 0


def test_kl_is_the_same_before_and_after_a_softmax():
    one, other = torch.randn(2, 4, 100)

    assert metrics.kl(one.softmax(1), other.softmax(1)) == pytest.approx(
        metrics.kl(one, other), rel=1e-4
    )


def test_all_calls_together_tell_a_logit_from_a_probability():
    def score(*pairs):
        calls = [[[torch.tensor([[x]])] for x in pair] for pair in pairs]
        return score_by(Criteria(metric=metrics.top1), pytree.tree_structure(0), calls).value

    assert score((0.4, 0.6), (0.9, 0.8)) == 0.5
    assert score((0.4, 0.6), (-2.5, -2.4)) == 1


def test_a_metric_that_has_no_meaning_there_is_an_error():
    with pytest.raises(ettap.EttapError, match="holds class ids"):
        metrics.kl(IDS, OTHER_IDS)
    with pytest.raises(ettap.EttapError, match="single number"):
        metrics.cosine(LOGITS[:1], FLIPPED[:1])


@pytest.mark.parametrize(("scale", "verdict"), [(1, "healthy"), (1e-3, "faulty")])
def test_a_binary_classifier_that_quantization_ruins_fails_top1(scale, verdict):
    torch.manual_seed(0)
    model, calls = nn.Linear(8, 1).eval(), [(4 * torch.randn(4, 8),) for _ in range(8)]
    options = {"quantize": "int8", "calibration": [(scale * x,) for (x,) in calls]}

    report = ettap.diagnose(model, calls, **options, metric=metrics.top1, min_score=0.9)

    assert report.verdict == verdict, report
