import subprocess
import sys

import pytest
import torch
from executorch.extension.pybindings import portable_lib
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap import taps
from ettap.reproduction import folder, inline
from tests.support import wrong_cases
from tests.support.lowering import quantized, same_bits
from tests.support.nets import Function, mlp, net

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

    made = ettap.repro(model, inputs, tmp_path / "bug", random_weights=True)

    assert (made.verified, made.ops) == (True, ("convolution", "_softmax"))
    assert {path.suffix for path in made.folder.iterdir()} == {
        ".py",
        ".pt2",
        ".pt",
        ".pte",
        ".bpte",
        ".md",
    }
    secret = model.first.weight.detach().numpy().tobytes()[:8]
    for path in made.folder.iterdir():
        assert secret not in path.read_bytes()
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
