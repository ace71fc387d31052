"""Inputs that cannot show a fault, and the calls that ettap adds to them.

XNNPACK ignores the `alpha` of `addmm`, which shows only on inputs that are not zero.
"""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ettap
from ettap.calls import sizes
from ettap.calls.choose import additions_for
from ettap.eager.interpreter import functional
from ettap.jobs.job import Method
from ettap.model.exported import exported_model
from tests.support.lowering import lower, lower_tapped
from tests.support.nets import Function, decode_loop, mlp
from tests.support.reports import assert_healthy, named

ROWS = ({0: Dim("rows", max=16)},)


class Scaled(nn.Linear):
    def __init__(self, alpha):
        super().__init__(4, 4)
        self.alpha = alpha

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight, alpha=self.alpha)


class OnZeros(nn.Module):
    inputs, options, purpose = (torch.zeros(2, 4),), {}, "random values"

    def __init__(self, alpha):
        super().__init__()
        self.scaled = Scaled(alpha)
        self.eval()

    def forward(self, x):
        return self.scaled(x)


class Recurrent(OnZeros):
    inputs, purpose = (torch.arange(8.0).view(2, 4) / 7,), "from the state"

    def __init__(self, alpha):
        super().__init__(alpha)
        self.register_buffer("state", torch.zeros(2, 4))

    def forward(self, x):
        y = self.scaled(self.state) + x
        self.state.copy_(y)
        return y


class PastAWindow(OnZeros):
    inputs, purpose = (torch.arange(12.0).view(3, 4) / 7,), "largest size, with 'x' of shape [16"
    options = {"dynamic_shapes": ROWS}  # noqa: RUF012

    def forward(self, x):
        return x + self.scaled(x * (torch.arange(x.shape[0])[:, None] >= 4))


BLIND = pytest.mark.parametrize("kind", [OnZeros, Recurrent, PastAWindow])


def added(model, inputs, **options):
    """The additions, without a lowering."""
    subject = exported_model(model.eval(), inputs, **options)
    with torch.no_grad():
        return additions_for(Method(subject, subject, None, None), functional(subject.exported))


def shapes(additions):
    return [[list(x.shape) for x in call.inputs] for call in additions.calls]


@BLIND
def test_an_added_call_shows_the_fault_and_the_culprit_says_so(kind):
    report = ettap.diagnose(kind(0.5), kind.inputs, **kind.options)

    assert (report.verdict, named(report)) == ("faulty", [("scaled", "backend")])
    assert "a call that ettap added" in report.culprits[0].problem
    assert kind.purpose in report.culprits[0].problem
    assert 0 < report.culprits[0].call < report.calls


@BLIND
def test_a_right_model_is_healthy_unaided_and_needs_no_more_builds(kind):
    report = ettap.diagnose(kind(1), kind.inputs, cache=False, **kind.options)

    assert_healthy(report)
    assert report.builds == 2
    assert any(
        note.startswith("ettap added call 1") and kind.purpose in note for note in report.notes
    )


@BLIND
def test_a_stored_run_on_such_calls_is_inconclusive(kind, tmp_path):
    program = lower_tapped(kind(1).requires_grad_(False), kind.inputs, **kind.options)
    with pytest.warns(ettap.EttapWarning) if kind is Recurrent else torch.no_grad():
        ettap.save_etrecord(program, tmp_path / "r", kind.inputs)

    run = ettap.run(program, kind.inputs, taps_as_outputs=True)
    report = ettap.analyze(tmp_path / "r", outputs=run)

    lack = {OnZeros: "placeholders", Recurrent: "initial value", PastAWindow: "one value only"}
    assert (report.verdict, len(report.doubts)) == ("inconclusive", 1)
    assert lack[kind] in report.doubts[0]


@pytest.mark.slow
@pytest.mark.parametrize("alpha, verdict", [(0.5, "faulty"), (1, "healthy")])
def test_ablate_makes_the_added_calls_too(alpha, verdict):
    found = ettap.ablate(OnZeros(alpha), OnZeros.inputs, workers=1)

    assert (found.verdict, len(found.culprits)) == (verdict, verdict == "faulty")
    assert "ettap added call 1" in str(found)


@pytest.mark.slow
def test_a_fault_that_only_an_added_call_shows_is_fixed_and_reproduced(tmp_path):
    case = PastAWindow(0.5), PastAWindow.inputs

    fix = ettap.fix(*case, dynamic_shapes=ROWS)

    assert (fix.verified, fix.modules) == (True, ("scaled",))
    assert ettap.repro(*case, tmp_path / "bug", dynamic_shapes=ROWS).modules == ("scaled",)


def test_calls_that_can_show_a_fault_get_no_more():
    model, calls, dynamic = decode_loop()

    assert added(*mlp()).calls == ()
    assert added(model, calls, dynamic_shapes=dynamic).calls == ()


def test_added_calls_stay_out_of_the_score_and_the_devices_outputs():
    model, (x,) = OnZeros(1), PastAWindow.inputs

    report = ettap.diagnose(
        model,
        (x,),
        dynamic_shapes=ROWS,
        metric=lambda reference, actual: -abs(len(actual) - 3),
        min_score=0,
        device_outputs=[model(x).detach()],
    )

    assert_healthy(report)
    assert (report.outputs.score, report.shipped.wrong_on) == (0, "neither")


def test_tokens_stay_in_their_table_and_a_mask_gets_padding():
    class Encoder(nn.Embedding):
        def forward(self, ids, attention_mask):
            return super().forward(ids) * attention_mask[..., None]

    ones = torch.ones(1, 8, dtype=torch.long)

    ((ids, mask),) = added(Encoder(5, 4), (ones, ones)).run

    assert 2 < len(ids.unique()) <= 5 and 0 <= ids.min() <= ids.max() < 5
    assert mask.tolist() == [[1] * 6 + [0] * 2]


def test_positions_count_on_and_start_again_where_the_cache_ends():
    model, calls, dynamic = decode_loop(steps=(3,))

    additions = added(model, calls, dynamic_shapes=dynamic)

    assert [call[1].tolist() for call in additions.run] == [[0, 1, 2], [3, 4, 5], [3], [*range(7)]]
    assert additions.lacks == ()


def test_derived_dimensions_and_guards_are_kept():
    class Pairs(nn.Module):
        def forward(self, x, y):
            return x + y[::2]

    class InFours(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] % 4 == 0 else x

    n = Dim("n", min=3, max=9)
    derived = added(Pairs(), (torch.randn(4), torch.randn(8)), dynamic_shapes=({0: n}, {0: 2 * n}))
    guarded = added(InFours(), (torch.randn(8),), dynamic_shapes=({0: Dim.DYNAMIC(max=30)},))

    assert shapes(derived) == [[[3], [6]], [[9], [18]]]
    assert shapes(guarded) == [[[4]], [[28]]]


def test_a_huge_size_is_capped_and_the_note_says_so(monkeypatch):
    monkeypatch.setattr(sizes, "MOST_BYTES", 3200)

    additions = added(OnZeros(1), (torch.randn(3, 4),), dynamic_shapes=({0: Dim("n", max=10**8)},))

    assert shapes(additions) == [[[1, 4]], [[100, 4]]]  # An input and an output, of 16 bytes a row.
    assert "whose values fit in" in additions.calls[1].purpose


def test_values_that_pytorch_makes_nan_of_are_dropped():
    root = Function(lambda self, x: x.sqrt())
    only_ones = Function(lambda self, x: (-(x - 1).abs()).sqrt())

    assert_healthy(ettap.diagnose(root, (torch.ones(4, 8),)))
    report = ettap.diagnose(only_ones, (torch.ones(4, 8),))

    assert (report.verdict, report.culprits) == ("inconclusive", [])
    assert "is all 1" in report.doubts[0]


def test_random_values_keep_to_the_range_of_fp16():
    model = Function(lambda self, x: torch.tanh(x * 50000 + 1))

    assert_healthy(ettap.diagnose(model, (torch.zeros(4, 8).half(),)))


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_a_quantized_model_on_placeholders_needs_only_real_calibration(is_calibrated):
    model, (x,) = mlp()
    calibration = [(x / 50,)] if is_calibrated else None

    report = ettap.diagnose(model, (x * 0,), quantize="int8", calibration=calibration)

    assert report.verdict == ("healthy" if is_calibrated else "inconclusive"), report
    assert any("calibrated on placeholders" in doubt for doubt in report.doubts) != is_calibrated


def test_state_is_followed_down_a_delay_line_and_one_that_never_moves_is_a_doubt():
    class Delay(nn.Module):
        def __init__(self, least):
            super().__init__()
            self.least = least
            self.register_buffer("newer", torch.zeros(4))
            self.register_buffer("older", torch.zeros(4))

        def forward(self, x):
            y = x + self.older
            self.older.copy_(self.newer * 2)
            self.newer.copy_(x * (x > self.least))
            return y

    moving, still = (added(Delay(least), (torch.rand(4),)) for least in (0, 9))

    assert (len(moving.calls), moving.lacks) == (2, ())
    assert "only read at its initial value" in still.lacks[0]


@pytest.mark.parametrize(("rows", "further", "lacks"), [(4, 4, 0), (20, 8, 1)])
def test_state_is_followed_down_the_rows_of_one_buffer(rows, further, lacks):
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("line", torch.zeros(rows, 4))

        def forward(self, x):
            y = x + self.line[0]
            self.line.copy_(torch.cat([self.line[1:], x[None]]))
            return y

    found = added(Delay(), (torch.rand(4),))

    assert (len(found.calls), len(found.lacks)) == (further, lacks)


def test_a_second_call_shows_python_state_that_export_baked_in():
    class Steps(nn.Linear):
        step = 0

        def forward(self, x):
            self.step += 1
            return super().forward(x) * self.step

    report = ettap.diagnose(Steps(4, 4).eval(), (torch.randn(2, 4),))

    assert [(culprit.kind, culprit.call) for culprit in report.culprits] == [("export", 1)]


@pytest.mark.slow
def test_a_program_that_fails_at_another_size_is_faulty():
    report = ettap.diagnose(OnZeros(1), PastAWindow.inputs, dynamic_shapes=({0: Dim("n")},))

    assert (report.verdict, report.failure.stage) == ("faulty", "execute")
    assert any("no upper bound" in note for note in report.notes)


def test_a_commands_own_call_on_zeros_hides_no_fault():
    from executorch.runtime import Runtime

    with ettap.capture() as captured:
        program = lower(OnZeros(0.5), (torch.randn(2, 4),))
        Runtime.get().load_program(program.buffer).load_method("forward").execute(OnZeros.inputs)

    assert named(ettap.diagnose(captured)) == [("scaled", "backend")]
