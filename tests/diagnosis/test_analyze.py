"""The verdict from files, and files that cannot give one."""

import shutil
import sys

import pytest
import torch
from executorch.runtime import Runtime
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from tests.support.lowering import lower_tapped, quantized
from tests.support.nets import Counter, Function, mlp, net
from tests.support.reports import assert_healthy, named

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore::ettap.EttapWarning")]


def record_and_run(program, inputs, folder):
    folder.mkdir(exist_ok=True)
    files = {"etdump": folder / "m.etdp", "debug_buffer": folder / "m.bin"}
    ettap.save_etrecord(program, folder / "m.etrecord", inputs)
    ettap.run(program, inputs, **files)
    return {"etrecord": folder / "m.etrecord", **files}


def run_without_ettap(program, inputs, folder):
    if sys.platform == "win32":
        pytest.skip("It writes an ETDump.")
    loaded = Runtime.get().load_program(program.buffer, enable_etdump=True, debug_buffer_size=10**6)
    method = loaded.load_method("forward")
    method.execute(inputs)
    loaded.write_etdump_result_to_file(str(folder / "own.etdp"), str(folder / "own.bin"))
    return {"etdump": folder / "own.etdp", "debug_buffer": folder / "own.bin"}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    torch.manual_seed(0)
    model, inputs = net()
    with planted(Fault("left")):
        program = lower_tapped(model, inputs)
    return program, inputs, record_and_run(program, inputs, tmp_path_factory.mktemp("faulty"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    model, inputs = mlp()
    program = lower_tapped(model, inputs)
    return program, inputs, record_and_run(program, inputs, tmp_path_factory.mktemp("other"))


def test_every_way_home_gives_the_same_report(faulty, tmp_path):
    program, inputs, files = faulty

    report = ettap.analyze(**files)

    assert (named(report), report.fidelity, report.builds) == (
        [("left", "backend")],
        "unchecked",
        0,
    )
    assert "nets.py" in report.culprits[0].source
    as_outputs = ettap.run(program, inputs, taps_as_outputs=True)
    assert ettap.analyze(files["etrecord"], outputs=as_outputs) == report
    assert (
        ettap.analyze(files["etrecord"], **run_without_ettap(program, inputs, tmp_path)) == report
    )


def test_what_the_stock_inspector_cannot_read(tmp_path):
    model, (x,) = net()
    last = (x.to(memory_format=torch.channels_last),)
    assert_healthy(ettap.analyze(**record_and_run(lower_tapped(model, last), last, tmp_path)))

    calls = [(torch.randn(2, 4),) for _ in range(3)]
    program = lower_tapped(Counter(0), calls[0])
    assert_healthy(ettap.analyze(**record_and_run(program, calls, tmp_path)))


def test_multi_output_kernels_and_quantization_loss(tmp_path):
    split = Function(lambda self, x: torch.cat(x.split(8, 1)[::-1], 1))
    model, inputs = mlp(norm=nn.LayerNorm(16), split=split)
    files = record_and_run(lower_tapped(quantized(model, inputs), inputs), inputs, tmp_path)

    report = ettap.analyze(**files, reference=model)

    assert_healthy(report)
    assert {"first", "norm", "last"} <= {loss.module for loss in report.quantization}


def test_an_input_that_the_application_passed_in_the_wrong_layout(tmp_path):
    model, (x,) = net()
    program = lower_tapped(model, (x,))
    ettap.save_etrecord(program, tmp_path / "m.etrecord", (x,))
    as_stored_channels_last = x.permute(0, 2, 3, 1).reshape(x.shape)

    report = ettap.analyze(
        tmp_path / "m.etrecord", **run_without_ettap(program, (as_stored_channels_last,), tmp_path)
    )

    assert (report.verdict, report.culprits) == ("faulty", [])
    assert [cause.kind for cause in report.causes] == ["input_layout"]


@pytest.mark.parametrize("name", ["etrecord", "etdump", "debug_buffer"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "text", "foreign"])
def test_a_bad_file_is_refused(faulty, other, name, damage, tmp_path):
    files, path = faulty[2], tmp_path / "damaged"
    data = files[name].read_bytes()
    if damage == "foreign":
        shutil.copy(other[2][name], path)
    elif damage != "missing":
        path.write_bytes(
            {"empty": b"", "cut": data[: len(data) // 2], "text": b"hello " * 9999}[damage]
        )

    with pytest.raises(
        ettap.EttapError,
        match=r"does not exist|cannot be read|too small|another program|different runs|not the one",
    ):
        ettap.analyze(**files | {name: path})


def test_another_runtimes_dump_of_another_program_or_other_inputs_is_refused(
    faulty, other, tmp_path
):
    program, (x,), files = faulty

    with pytest.raises(ettap.EttapError, match="another program"):
        ettap.analyze(files["etrecord"], **run_without_ettap(*other[:2], tmp_path))
    with pytest.raises(ettap.EttapError, match="not the one in the record"):
        ettap.analyze(files["etrecord"], **run_without_ettap(program, (x + 1,), tmp_path))


def test_the_same_model_with_other_weights_is_another_program(faulty, tmp_path):
    _, inputs, files = faulty
    retrained = lower_tapped(net()[0], inputs)

    with pytest.raises(ettap.EttapError, match="another program"):
        ettap.analyze(
            **record_and_run(retrained, inputs, tmp_path) | {"etrecord": files["etrecord"]}
        )


def test_a_missing_debug_buffer_is_never_read_as_zeros(faulty):
    with pytest.raises(ettap.EttapError, match="debug_buffer="):
        ettap.analyze(**faulty[2] | {"debug_buffer": None})
