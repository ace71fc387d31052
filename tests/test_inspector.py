"""The unmodified Inspector gives one true row for each tap."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
from executorch.devtools import Inspector, parse_etrecord
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap import taps
from ettap.etrecord.etrecord import load_record
from tests.support.lowering import inspector, lower, lower_tapped, quantized, rows
from tests.support.nets import Counter, Function, mlp, net

pytestmark = pytest.mark.core


def stock_gaps(program, inputs, folder):
    return [
        gap for (gap,) in inspector(program, inputs, folder).calculate_numeric_gap("SNR")["gap"]
    ]


def test_a_healthy_model_has_a_clean_row_for_each_tap(tmp_path):
    model, inputs = net()

    gaps = stock_gaps(lower_tapped(model, inputs), inputs, tmp_path)

    assert len(gaps) == 7
    assert min(gaps) > 90


@pytest.mark.parametrize(("faulty", "sibling"), [("left", "right"), ("right", "left")])
def test_a_planted_fault_shows_in_its_own_row_and_not_its_siblings(faulty, sibling, tmp_path):
    model, inputs = net()
    with planted(Fault(faulty, size=0.01)):
        program = lower_tapped(model, inputs)

    table = rows(program, inputs, tmp_path)

    gap = dict(zip(table.module, table.gap, strict=True))
    assert 35 < gap[faulty] < 45
    assert min(gap["stem"], gap["pool"], gap[sibling]) > 90
    assert stock_gaps(program, inputs, tmp_path) == list(table.gap)[::-1]


def test_int8_rows_are_within_a_step(tmp_path):
    model, inputs = net()

    table = rows(lower_tapped(quantized(model, inputs), inputs), inputs, tmp_path)

    assert {"stem", "left", "right", "head"} <= set(table.module)
    stem = table[table.op == "convolution"].iloc[0]
    assert stem.runtime_intermediate_output.dtype == torch.int8
    assert (stem.aot_intermediate_output.int() - stem.runtime_intermediate_output).abs().max() <= 1


class SeveralOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.bn = nn.BatchNorm2d(4)
        self.pool = nn.MaxPool2d(2)
        self.ln = nn.LayerNorm(4)

    def forward(self, x):
        left, right = self.ln(self.pool(self.bn(self.conv(x)))).split(2, dim=1)
        return *torch.topk(left * right, 2), right


@pytest.mark.filterwarnings("ignore::ettap.EttapWarning")
def test_taps_behind_multi_output_operators_have_stock_rows(tmp_path):
    model, inputs = SeveralOutputs().eval(), (torch.randn(1, 3, 8, 8),)
    selector = taps.modules("bn", "pool", "ln") | taps.ops("split", "topk", "mul")
    program = lower_tapped(model, inputs, selector)

    gaps = stock_gaps(program, inputs, tmp_path)

    assert len(gaps) == 8  # bn, pool, ln, two pieces, mul, and topk's values and indices
    assert min(gaps) > 90
    assert sorted(rows(program, inputs, tmp_path).gap) == sorted(gaps)


def test_the_comparator_has_rows_for_pieces_that_nobody_selected(tmp_path):
    model, inputs = SeveralOutputs().eval(), (torch.randn(1, 3, 8, 8),)

    table = rows(lower_tapped(model, inputs), inputs, tmp_path)

    assert list(table.op).count("split_with_sizes_copy") == 2
    assert table.gap.min() > 90


def test_dynamic_shapes_at_another_size(tmp_path):
    model, inputs = mlp()
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    program = lower_tapped(model, inputs, dynamic_shapes=shapes)

    table = rows(program, (torch.randn(7, 8),), tmp_path)

    assert [len(tensor) for tensor in table.runtime_intermediate_output] == [7, 7, 7]
    assert table.gap.min() > 90


def test_tied_weights_constants_and_two_inputs(tmp_path):
    def forward(self, x, y):
        h = torch.erf(self.proj(x) * torch.tensor([1.0, 2.0, 3.0, 4.0]))
        return self.proj(h + y) + self.offset

    model = Function(
        forward, proj=nn.Linear(4, 4), offset=nn.Buffer(torch.randn(4), persistent=False)
    )
    inputs = (torch.randn(2, 4), torch.randn(2, 4))

    table = rows(lower_tapped(model, inputs), inputs, tmp_path)

    assert list(table.op) == ["linear", "mul", "erf", "add", "linear", "add"]
    assert table.gap.min() > 90
    torch.testing.assert_close(table.aot_intermediate_output.iloc[-1], model(*inputs))


def test_control_flow_has_rows_around_it(tmp_path):
    def forward(self, x):
        h = self.proj(x)
        return torch.tanh(torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)))

    model, inputs = Function(forward, proj=nn.Linear(4, 4)), (torch.randn(2, 4),)
    program = lower_tapped(model, inputs)

    table = rows(program, inputs, tmp_path)

    assert list(table.op) == ["linear", "sum", "gt", "cond", "tanh"]
    assert table.gap.min() > 90
    torch.testing.assert_close(ettap.run(program, inputs, taps_as_outputs=True)[0], model(*inputs))


def test_channels_last_is_told_of_and_mended_by_the_comparator(tmp_path):
    model, (x,) = net()
    inputs = (x.to(memory_format=torch.channels_last),)

    with pytest.warns(ettap.EttapWarning, match="channels-last"):
        table = rows(lower_tapped(model, inputs), inputs, tmp_path)

    assert table.gap.min() > 90


def test_half_precision_several_calls_and_state_are_told_of(tmp_path):
    model, inputs = Counter(0).half(), (torch.randn(2, 4).half(),)

    with pytest.warns(ettap.EttapWarning) as told:
        ettap.save_etrecord(lower_tapped(model, inputs), tmp_path / "m.etrecord", [inputs, inputs])

    text = " ".join(str(warning.message) for warning in told)
    assert "fp16" in text
    assert "this record has 2" in text
    assert "mutable buffers" in text
    assert len(load_record(tmp_path / "m.etrecord").calls) == 2


def test_a_nan_is_not_read_as_zero():
    gap = ettap.comparator("MSE").element_compare(torch.zeros(3), torch.full((3,), torch.nan))

    assert gap != gap


def test_the_comparator_refuses_a_dump_without_the_taps(tmp_path):
    model, inputs = mlp(norm=nn.LayerNorm(16))
    inspector(lower_tapped(model, inputs), inputs, tmp_path)
    other, other_inputs = mlp()
    files = {"etdump": tmp_path / "o.etdp", "debug_buffer": tmp_path / "o.bin"}
    ettap.run(lower_tapped(other, other_inputs), other_inputs, **files)
    foreign = Inspector(
        etdump_path=str(files["etdump"]),
        etrecord=str(tmp_path / "m.etrecord"),
        debug_buffer_path=str(files["debug_buffer"]),
    )

    with pytest.raises(ettap.EttapError, match="a run of this program"):
        foreign.calculate_numeric_gap(ettap.comparator())


@pytest.mark.slow
def test_the_record_is_enough_for_a_process_without_ettap(tmp_path):
    model, inputs = net()
    inspector(lower_tapped(model, inputs), inputs, tmp_path)
    script = (
        "import sys; sys.modules['ettap'] = None\n"
        "from executorch.devtools import Inspector\n"
        "i = Inspector(etdump_path='m.etdp', etrecord='m.etrecord', debug_buffer_path='m.bin')\n"
        "print(sum(gap > 90 for gap, in i.calculate_numeric_gap('SNR')['gap']))"
    )

    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.stdout.split()[-1:] == ["7"], done.stderr


def test_the_record_is_a_stock_etrecord_with_a_version_and_the_weights_once(tmp_path):
    model, inputs = nn.Linear(512, 512).eval(), (torch.randn(1, 512),)
    path = tmp_path / "m.etrecord"

    ettap.save_etrecord(lower_tapped(model, inputs), path, inputs)

    assert parse_etrecord(str(path))._delegate_map["ettap"]["version"] == 5
    assert path.stat().st_size < 1.1 * model.weight.nbytes


def test_a_record_from_the_future_is_refused(tmp_path):
    model, inputs = mlp()
    ettap.save_etrecord(lower_tapped(model, inputs), tmp_path / "now", inputs)
    with (
        zipfile.ZipFile(tmp_path / "now") as now,
        zipfile.ZipFile(tmp_path / "later", "w") as later,
    ):
        for name in now.namelist():
            newer = json.dumps({"ettap": {"version": 99}})
            later.writestr(name, newer if name == "delegate_map" else now.read(name))

    with pytest.raises(ettap.EttapError, match="Upgrade ettap"):
        load_record(tmp_path / "later")


def test_an_untapped_program_has_no_record_and_the_old_file_stays(tmp_path):
    model, inputs = mlp()
    path = tmp_path / "m.etrecord"
    path.write_text("precious")

    with pytest.raises(ettap.EttapError, match="TappingPartitioner"):
        ettap.save_etrecord(lower(model, inputs), path, inputs)

    assert path.read_text() == "precious"
