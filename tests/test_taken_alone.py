"""`passes/` and `partitioner_wrappers/` work in a copy that has no `backends/`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

import ettap
from ettap.backends import known_backends

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(sys.platform == "win32", reason="It writes an ETDump."),
]

ROOT = Path(__file__).parent.parent
TAKEN = [
    "passes/**/*.py",
    "partitioner_wrappers/*.py",
    *(f"src/ettap/{name}.py" for name in ("errors", "_limits")),
    *(f"src/ettap/_upstream/{name}.py" for name in ("__init__", "deferred", "sinks")),
    *(f"src/ettap/etrecord/{name}.py" for name in ("instructions", "plans", "stock")),
]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for file in (file for pattern in TAKEN for file in ROOT.glob(pattern)):
        copy = folder / "ettap" / file.relative_to(ROOT).as_posix().removeprefix("src/ettap/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    for package in ("", "etrecord"):
        (folder / "ettap" / package / "__init__.py").touch()
    script = shutil.copy(ROOT / "tests" / "support" / "taken_alone.py", folder)
    environment = {**os.environ, "PYTHONPATH": ""}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["borrowed"] == []
    return found


def test_the_stock_inspector_has_a_true_row_for_each_layer_inside_the_delegate(seen):
    assert seen["instructions"] == ["XnnpackBackend"]
    assert sorted(seen["eager"]) == [["head"], ["left"], ["product"], ["right"], ["stem"]]
    assert seen["runtime"] == seen["eager"]
    assert min(seen["gaps"]) > 90
    assert seen["same_bits"]


def test_a_layer_can_be_kept_off_the_delegate(seen):
    assert seen["restricted"] == ["XnnpackBackend", "aten::sigmoid"]


def test_no_rules_are_guessed_without_the_registry(seen):
    assert "nothing says what XnnpackBackend fuses" in seen["refusal"]


@pytest.mark.parametrize("backend", known_backends(), ids=lambda backend: backend.name)
def test_with_the_registry_each_backend_has_its_own_rules(backend):
    wrapper = ettap.TappingPartitioner(XnnpackPartitioner())

    assert wrapper.rules_for(backend.backend_id) is backend.fusion
