"""The reproductions of docs/upstream-faults.md, and the faults of the stock Inspector.

Each test asserts that a fault is still there. When one fails, upstream has mended it.
"""

import doctest
import math
import re
from pathlib import Path

import pytest
import torch
from executorch.devtools import Inspector
from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.devtools.inspector.numerical_comparator import MSEComparator, SNRComparator
from executorch.runtime import Runtime

import ettap
from tests.support.backends import available
from tests.support.lowering import inspector, lower_tapped
from tests.support.nets import Counter, Function, mlp, net

pytestmark = [pytest.mark.filterwarnings("ignore::ettap.EttapWarning"), pytest.mark.slow]
PAGE = (Path(__file__).parents[1] / "docs" / "upstream-faults.md").read_text("utf-8")


def blocks(language, text=PAGE):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def sessions():
    for section in re.split(r"\n#+ ", PAGE):
        for session in blocks("pycon", section):
            needs = set(re.findall(r'backend[(=]"([\w-]+)"', session))
            marks = [pytest.mark.backends] * bool(needs)
            yield pytest.param(session, needs, id=section.partition("\n")[0], marks=marks)


@pytest.mark.parametrize(("session", "needs"), list(sessions()))
def test_the_pages_reproductions(session, needs):
    for name in needs:
        available(name)
    exec("\n".join(blocks("python")), names := {"__name__": "page"})
    test = doctest.DocTestParser().get_doctest(session, names, "page", None, 0)

    failed, tried = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)

    assert (failed, tried > 0) == (0, True)


def gaps(reader):
    return [gap for found in reader.calculate_numeric_gap("SNR")["gap"] for gap in found]


@pytest.fixture(scope="module")
def plain():
    torch.manual_seed(0)
    model, inputs = mlp()
    return lower_tapped(model, inputs), inputs


def test_strides_are_ignored(tmp_path):
    model, (x,) = net()
    inputs = (x.to(memory_format=torch.channels_last),)

    assert min(gaps(inspector(lower_tapped(model, inputs), inputs, tmp_path))) < 20


def test_a_dump_with_fp16_does_not_parse(tmp_path):
    model, (x,) = mlp()
    pte = lower_tapped(model.half(), (x.half(),)).buffer
    program = Runtime.get().load_program(pte, enable_etdump=True, debug_buffer_size=2**16)
    program.load_method("forward").execute([x.half()])
    program.write_etdump_result_to_file(str(tmp_path / "dump"), str(tmp_path / "buffer"))

    with pytest.raises(Exception):  # noqa: B017  Which one depends on what flatc meets first.
        deserialize_from_etdump_flatcc((tmp_path / "dump").read_bytes())


def test_nan_is_read_as_zero():
    assert MSEComparator().element_compare(torch.zeros(3), torch.full((3,), torch.nan)) == 0


def test_equal_zeros_have_no_snr():
    assert math.isnan(SNRComparator().element_compare(torch.zeros(3), torch.zeros(3)))


def test_a_delegates_rows_come_last_first_under_one_label(plain, tmp_path):
    table = inspector(*plain, tmp_path).calculate_numeric_gap("SNR")

    assert [value.shape[1] for value in table.runtime_intermediate_output] == [4, 16, 16]
    assert len(set(map(str, table.aot_ops))) == 1


def test_a_missing_debug_buffer_is_read_as_zeros(plain, tmp_path):
    inspector(*plain, tmp_path)
    reader = Inspector(etdump_path=str(tmp_path / "m.etdp"), etrecord=str(tmp_path / "m.etrecord"))

    table = reader.calculate_numeric_gap("SNR")

    assert [value.any() for value in table.runtime_intermediate_output] == [False] * 3


def test_calls_that_differ_are_refused(plain, tmp_path):
    program, (x,) = plain

    with pytest.raises(AssertionError):
        gaps(inspector(program, [(x,), (x + 1,)], tmp_path))


def test_comparing_changes_the_references_buffers(tmp_path):
    inputs = (torch.randn(2, 4),)
    reader = inspector(lower_tapped(Counter(0), inputs), inputs, tmp_path)

    assert min(gaps(reader)) > 90 > min(gaps(reader))


def test_a_getitem_has_no_row(tmp_path, monkeypatch):
    model, inputs = Function(lambda self, x: x.erf().topk(2)), (torch.randn(2, 4),)
    program = lower_tapped(model, inputs)
    with_copies = gaps(inspector(program, inputs, tmp_path))

    monkeypatch.setattr("ettap.etrecord.stock._name_getitems", lambda reference: None)

    assert len(gaps(inspector(program, inputs, tmp_path))) < len(with_copies) == 3


def test_a_list_of_tensors_has_no_rows_of_its_own(tmp_path):
    model = Function(lambda self, x: torch.atan2(*x.erf().split(2, dim=1)))
    inputs = (torch.randn(2, 4),)
    reader = inspector(lower_tapped(model, inputs), inputs, tmp_path)

    assert (
        len(reader.calculate_numeric_gap("SNR"))
        < len(reader.calculate_numeric_gap(ettap.comparator()))
        == 4
    )
