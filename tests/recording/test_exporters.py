"""Real entry points, in processes of their own, on tiny models."""

import pytest

from benchmarks import exporters

LIBRARIES = ("export_llm", "optimum-text", "optimum-whisper", "ultralytics")
MARKS = dict.fromkeys(LIBRARIES, pytest.mark.exporters)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=MARKS.get(name, pytest.mark.backends)) for name in exporters.CASES],
)
def test_an_export_is_healthy_and_its_planted_fault_is_named_and_mended(name, tmp_path):
    case, result = exporters.tried(name, tmp_path, small=True)

    assert (result.healthy.verdict, result.healthy.fidelity) == ("healthy", "bitwise"), (
        result.healthy
    )
    assert result.same_bytes is not False
    assert f"FIXED: by keeping {case.module} off the delegate." in result.faulty
    assert result.faulty.count("The fault: ") == 1
    assert result.verified and result.applied
