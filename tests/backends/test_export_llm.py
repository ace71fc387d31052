"""ExecuTorch's own exporter of language models, unedited, on a tiny Llama."""

import os
from dataclasses import replace

import pytest

from benchmarks.exporters import export_llm
from tests.support.backends import available
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.backends

STATIC = ("model.enable_dynamic_shape=False", "export.max_seq_length=16")
SETTINGS = {
    "qnn": ("backend.qnn.enabled=True",),
    "coreml": (
        "backend.coreml.enabled=True",
        "backend.coreml.enable_state=True",
        "backend.coreml.ios=18",
    ),
}


@pytest.fixture
def export(tmp_path, monkeypatch):
    def case(name, *more, blocks=1):
        for library in available(name).libraries([], False):
            monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=os.pathsep)
        settings = *STATIC, "export.max_context_length=16", *SETTINGS[name], *more
        return replace(export_llm(tmp_path, True, settings, blocks), backend=name)

    return case


@pytest.mark.parametrize("backend", SETTINGS)
def test_a_right_program_is_healthy(export, backend, tmp_path):
    report = export(backend).diagnosed(tmp_path)

    assert_healthy(report)
    assert report.fidelity == "bitwise"


@pytest.mark.parametrize(("backend", "layer"), [("qnn", "w1.conv"), ("coreml", "w1")])
def test_a_fault_in_one_block_of_three_is_named(export, backend, layer, tmp_path):
    module = f"layers.1.feed_forward.{layer}"
    case = replace(export(backend, blocks=3), module=module, kind="weight")

    assert named(case.with_the_fault().diagnosed(tmp_path)) == [(module, "backend")]


def test_the_cache_that_qnn_spoils_is_the_only_culprit(export, tmp_path):
    report = export("qnn", "quantization.pt2e_quantize=qnn_16a4w").diagnosed(tmp_path)

    assert (report.verdict, report.fidelity) == ("faulty", "bitwise")
    assert {(c.module, c.operator) for c in report.culprits} == {
        ("layers.0.attention", "index_put")
    }


def test_what_core_mls_compression_loses_is_not_put_down_to_the_backend(export, tmp_path):
    report = export("coreml", "backend.coreml.quantize=b4w").diagnosed(tmp_path)

    assert (report.loss.to, report.loss.is_faithful, report.culprits) == ("quantization", True, [])
