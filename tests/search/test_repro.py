import subprocess
import sys
from unittest import mock

import pytest
import torch
from executorch.extension.pybindings import portable_lib
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ettap
from benchmarks.faults import Fault, backend_details, planted
from ettap import taps
from ettap.reproduction import folder, inline
from ettap.reproduction.random_data import drawn_like
from tests.support import wrong_cases
from tests.support.lowering import quantized, same_bits
from tests.support.nets import Function, mlp, net, with_a_table

pytestmark = pytest.mark.slow


def test_a_range_is_extracted_with_the_runtimes_own_tensors():
    model, (x,) = net()

    with planted(Fault("stem", size=0.5)):
        part = ettap.extract(model, (x,), taps.modules("left", "right"))

    ((fed,), _) = part.example_inputs
    model.stem.weight.data *= 1.5
    torch.testing.assert_close(fed, model.pool(model.act(model.norm(model.stem(x)))))
    torch.testing.assert_close(part.module()(fed), (model.left(fed), model.right(fed)))


def test_a_repro_fails_without_ettap_and_without_the_users_weights(tmp_path):
    model, inputs = wrong_cases.wrong_axis()
    wrong_cases.skip_unless_wrong(model, inputs)

    made = ettap.repro(model, inputs, tmp_path / "bug")

    assert (made.verified, made.ops) == (True, ("convolution", "_softmax"))
    assert {path.suffix for path in made.folder.iterdir()} == {
        ".py",
        ".pt2",
        ".pt",
        ".pte",
        ".bpte",
        ".md",
    }
    secrets = [x.detach().numpy().tobytes()[:8] for x in (model.first.weight, inputs[0])]
    for path in made.folder.iterdir():
        assert not any(secret in path.read_bytes() for secret in secrets)
        assert b"wrong_cases" not in path.read_bytes()
    report = (made.folder / "report.md").read_text()
    for part in ("- executorch 1.", "| Expected | Got |", "`_softmax` delegated alone", "portable"):
        assert part in report
    pasted = subprocess.run(
        [sys.executable, "-c", report.split("```python")[1].split("```")[0]], capture_output=True
    )
    assert b"Tensor-likes are not close" in pasted.stderr, report
    bundle = portable_lib._load_bundled_program_from_buffer(
        (made.folder / "model.bpte").read_bytes()
    )
    with pytest.raises(RuntimeError):
        bundle.verify_result_with_bundled_expected_output("forward", 0)


def test_a_table_of_constants_is_cut_out_with_its_first_reader(tmp_path):
    with planted(Fault("table", "operator")):
        made = ettap.repro(*with_a_table(), tmp_path / "bug")

    assert (made.modules, made.ops) == (("table", "first"), ("mul", "sigmoid", "mul"))


def test_real_data_goes_in_only_if_asked_for(tmp_path):
    """The fault is there only for one weight."""
    model, inputs = mlp()
    details, first = backend_details("xnnpack"), float(model.last.weight.data[0, 0])
    own = details.preprocess

    def spoiled(program, specs):
        weights = [x for x in program.state_dict.values() if x.dim() == 2]
        if any(float(x[0, 0]) == first for x in weights):
            raise ValueError("not this weight")
        return own(program, specs)

    with mock.patch.object(details, "preprocess", spoiled):
        with pytest.raises(ettap.EttapError, match="--no-random-weights"):
            ettap.repro(model, inputs, tmp_path / "bug")
        assert not (tmp_path / "bug").exists()
        made = ettap.repro(model, inputs, tmp_path / "bug", random_weights=False)

    assert "THE REAL ONES" in str(made)
    assert model.last.weight.data.numpy().tobytes() in (made.folder / "model.pt2").read_bytes()


@given(
    st.sampled_from([torch.float32, torch.float16, torch.int64, torch.int8]),
    st.sampled_from(["typical", "full", "offset"]),
    st.sampled_from([0.01, 1, 2e4]),
)
def test_random_data_has_the_form_of_the_real_and_not_its_values(dtype, spread, size):
    real = (torch.randn(2, 3, 4, 5) * (size if dtype.is_floating_point else 40)).clamp(-6e4, 6e4)
    real = real.to(dtype).contiguous(memory_format=torch.channels_last)

    drawn = drawn_like(real, spread, torch.Generator().manual_seed(1))

    assert (drawn.dtype, drawn.stride(), drawn.isfinite().all()) == (dtype, real.stride(), True)
    assert (drawn == real).float().mean() < 0.1
    assert 0.2 < drawn.double().abs().mean() / real.double().abs().mean() < 5


@pytest.mark.parametrize("form", ["float", "half", "int8"])
def test_a_graph_as_python_gives_the_same_bits(form):
    model, (x,) = mlp(
        mask=Function(lambda self, x: x.masked_fill(x > 0, -torch.inf).max(1, True)[0] + x)
    )
    model, x = (model.half(), x.half()) if form == "half" else (model, x)
    model = quantized(mlp()[0], (x,)) if form == "int8" else model

    sources = inline.sources(torch.export.export(model, (x,)))
    program = inline.program_of(sources[-1])

    assert same_bits(program.module()(*program.example_inputs[0]), [model(x)])
    assert len(sources[0]) < len(sources[-1]) and "first" not in sources[-1]


def test_a_script_that_passes_or_breaks_otherwise_is_not_verified(tmp_path):
    for ending, kind, expected in [
        ("raise SystemExit(1)", "execute", True),
        ("", "execute", False),
        ("import ettap", "wrong", False),
    ]:
        (tmp_path / "repro.py").write_text(f"print('stage: execute')\n{ending}")
        assert folder._script_fails(tmp_path, kind, 60) == expected


def test_nothing_is_overwritten_and_a_healthy_model_has_no_repro(tmp_path):
    (tmp_path / "report.md").write_text("mine")

    with pytest.raises(ettap.EttapError, match="--force"):
        ettap.repro(*mlp(), tmp_path)
    with pytest.raises(ettap.EttapError, match="there is no repro"):
        ettap.repro(*mlp(), tmp_path, force=True, check_fidelity=False)

    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_assertion_fails_with_the_diagnosis_unless_only_the_first_output_counts():
    model = Function(lambda self, x: (self.a(x), self.b(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    options = {
        "test_inputs": [(torch.randn(5, 4),)],
        "dynamic_shapes": (({0: torch.export.Dim("batch", max=8)},),),
        "check_fidelity": False,
        "atol": 1e-5,
    }

    with planted(Fault("b")):
        with pytest.raises(AssertionError, match=r"^FAULTY: b, nets.py line"):
            ettap.testing.assert_lowers_correctly(model, (torch.randn(2, 4),), **options)
        report = ettap.testing.assert_lowers_correctly(
            model, (torch.randn(2, 4),), first_output_only=True, **options
        )

    assert ([row.module for row in report.rows], report.calls) == (["a"], 2)
