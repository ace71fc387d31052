import re

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from torch import nn

import ettap
from ettap.errors import RunError
from ettap.targets import session
from tests.support.lowering import lower_tapped, same_bits, tapping
from tests.support.nets import Counter, Function, mlp

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def lowered():
    torch.manual_seed(0)
    model, inputs = mlp()
    return model, inputs, lower_tapped(model, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_taps_come_home_as_outputs_in_any_precision(dtype):
    model, (x,) = mlp(norm=nn.LayerNorm(16))
    model, inputs = model.to(dtype), (x.to(dtype),)
    program = lower_tapped(model, inputs)

    result = ettap.run(program, inputs, taps_as_outputs=True)

    assert same_bits(result, ettap.run(program, inputs))
    tolerance = 8 * torch.finfo(dtype).eps
    expected = model[:2](*inputs)
    torch.testing.assert_close(result.taps["aten_tanh_default"], expected, atol=tolerance, rtol=0)


def test_calls_in_a_list_share_one_loaded_program():
    model, inputs = Counter(0), (torch.randn(2, 4),)
    program = lower_tapped(model, inputs)

    results = ettap.run(program, [inputs] * 3, taps_as_outputs=True)

    for result in results:
        torch.testing.assert_close(result[0], model(*inputs))
        torch.testing.assert_close(result.taps["aten_add_tensor"], model.total)


def test_a_pte_file_runs_and_its_record_finds_the_taps(lowered, tmp_path):
    model, inputs, program = lowered
    (tmp_path / "m.pte").write_bytes(program.buffer)
    ettap.save_etrecord(program, tmp_path / "m.etrecord", inputs)

    result = ettap.run(
        tmp_path / "m.pte", inputs, taps_as_outputs=True, etrecord=tmp_path / "m.etrecord"
    )

    torch.testing.assert_close(result.taps["aten_linear_default"], model.first(*inputs))
    with pytest.raises(ettap.EttapError, match="another program"):
        other = lower_tapped(*mlp(gate=nn.ReLU())).buffer
        ettap.run(other, inputs, taps_as_outputs=True, etrecord=tmp_path / "m.etrecord")


def test_weights_in_a_separate_file():
    model, inputs = mlp(norm=nn.LayerNorm(16))
    edge = to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=[tapping()])
    program = edge.to_executorch(ExecutorchBackendConfig(external_constants=True))

    torch.testing.assert_close(ettap.run(program, inputs, taps_as_outputs=True)[0], model(*inputs))


def test_a_native_crash_is_an_error_and_the_next_run_works(lowered, tmp_path, monkeypatch):
    model, inputs, program = lowered
    monkeypatch.setattr(session, "debug_buffer_size", lambda plan, calls: 64)  # The runtime aborts.
    monkeypatch.setattr(session, "_LARGEST_DEBUG_BUFFER", 64)

    with pytest.raises(RunError, match=r"(?s)crashed with SIGABRT while running.*debug buffer"):
        ettap.run(program, inputs, etdump=tmp_path / "m.etdp", debug_buffer=tmp_path / "m.bin")

    assert not list(tmp_path.iterdir())
    torch.testing.assert_close(ettap.run(program, inputs)[0], model(*inputs))


def test_the_debug_buffer_grows_for_a_loop(tmp_path):
    from torch._higher_order_ops.map import map as map_rows

    model = Function(lambda self, x: torch.tanh(map_rows(lambda row: row.erf().cumsum(0), x)))
    inputs = (torch.randn(64, 64),)

    result = ettap.run(
        lower_tapped(model, inputs),
        inputs,
        etdump=tmp_path / "m.etdp",
        debug_buffer=tmp_path / "m.bin",
    )

    torch.testing.assert_close(result[0], model(*inputs))


def test_a_kernels_refusal_comes_with_its_message():
    model = Function(lambda self, x: self.table(x), table=nn.Embedding(4, 2))
    program = lower_tapped(model, (torch.tensor([1]),))

    with pytest.raises(RunError, match=r"(?s)failed while running.*embedding"):
        ettap.run(program, (torch.tensor([9]),))


def test_a_run_that_takes_too_long_is_stopped(lowered):
    model, inputs, program = lowered

    with pytest.raises(RunError, match="did not finish"):
        ettap.run(program, inputs, timeout=0)

    torch.testing.assert_close(ettap.run(program, inputs)[0], model(*inputs))


def test_an_input_in_another_layout_is_converted_and_told_of(lowered):
    model, _, program = lowered
    x = torch.randn(8, 4).t()

    with pytest.warns(ettap.EttapWarning, match="memory layout"):
        torch.testing.assert_close(ettap.run(program, (x,))[0], model(x))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (torch.zeros(4, 8), {}, "`inputs` is a tuple"),
        ([], {}, "an empty list"),
        ((), {}, "takes 1 input(s) (input_1) and got 0"),
        ((torch.zeros(4, 9),), {}, "[4, 9], but the model takes torch.float32 [4, 8]"),
        ((torch.zeros(4, 8).double(),), {}, "is torch.float64"),
        (None, {"method": "encode"}, "one of: forward"),
        (None, {"etdump": "m.etdp"}, "Give both"),
        (None, {"etdump": "no/such/m.etdp", "debug_buffer": "m.bin"}, "folder does not exist"),
    ],
)
def test_bad_requests_are_refused(lowered, inputs, options, message):
    _, good_inputs, program = lowered

    with pytest.raises(ettap.EttapError, match=re.escape(message)):
        ettap.run(program, good_inputs if inputs is None else inputs, **options)


def test_files_that_are_no_program_are_refused(lowered, tmp_path):
    _, inputs, program = lowered

    for data in (b"", b"not a program", program.buffer[:200]):
        with pytest.raises(ettap.EttapError, match=r"whole \.pte"):
            ettap.run(data, inputs)
    with pytest.raises(ettap.EttapError, match="does not exist"):
        ettap.run(tmp_path / "absent.pte", inputs)


def test_half_precision_cannot_go_in_an_etdump(tmp_path):
    model, (x,) = mlp()
    program = lower_tapped(model.half(), (x.half(),))

    with pytest.raises(ettap.EttapError, match="taps_as_outputs"):
        ettap.run(program, (x.half(),), etdump=tmp_path / "m.etdp", debug_buffer=tmp_path / "m.bin")
