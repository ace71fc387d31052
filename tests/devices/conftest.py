import os
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import ettap
from benchmarks.faults import Fault, planted
from ettap.devtools.cli import app
from ettap.devtools.device.building import build_runner
from tests.support.lowering import lower_tapped
from tests.support.nets import mlp


@pytest.fixture(scope="session")
def own(tmp_path_factory):
    """Under a name that does not tell what it is."""
    path = tmp_path_factory.mktemp("a runner") / "mine"
    result = CliRunner().invoke(app, ["build-runner", "-o", str(path)])
    assert result.exit_code == 0, result.stderr
    return path


@pytest.fixture(scope="session")
def runners(own, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    build_runner(folder / "both", Path(__file__).parents[1] / "support" / "stock_runner.cpp")
    found = {"own": own}
    for name in ("executor_runner", "qnn_executor_runner"):
        built = os.environ.get(f"ETTAP_TEST_{name.upper()}", folder / "both")
        found[name] = Path(shutil.copy(built, folder / name))
    return found


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    torch.manual_seed(0)
    model, inputs = mlp()
    with planted(Fault("first")):
        program = lower_tapped(model, inputs)
    record = tmp_path_factory.mktemp("faulty") / "m.etrecord"
    ettap.save_etrecord(program, record, inputs)
    return program, inputs, record
