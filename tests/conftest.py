import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from typer.testing import CliRunner

from ettap.cli import app
from ettap.lowering import background
from ettap.targets.build_runner import compile_runner
from ettap.targets.session import Session
from tests.support.speed import spare_repeated_work

# Without this variable, ExecuTorch's Qualcomm backend would download an SDK.
os.environ.setdefault("QNN_SDK_ROOT", "")
os.environ.pop("ETTAP_CACHE_MIB", None)
spare_repeated_work()

settings.register_profile(
    "ettap",
    max_examples=int(os.environ.get("ETTAP_EXAMPLES", 15)),
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],  # Shrinking would lower hundreds of models.
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("ettap")

if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)


def pytest_collection_finish():
    """Lowering makes many objects, and each full collection would walk all of torch's too."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _as_a_user_has_it(tmp_path_factory):
    """The cache is on, but not in the real home. Commands can import the tests' models."""
    with pytest.MonkeyPatch.context() as patch:
        home = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{home}/huggingface"))
        for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def _skipped_where_there_is_no_etdump():
    """ExecuTorch's wheel for Windows has no tracer."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "win32":
            patch.setattr(Session, "dump", lambda *_: pytest.skip("It writes an ETDump."))
        yield


@pytest.fixture(autouse=True)
def cache(_as_a_user_has_it, tmp_path_factory):
    """ettap's folder in an empty cache, so that no test's builds depend on those before it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home := tmp_path_factory.mktemp("a cache")))
        yield home / "ettap"
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(scope="module")
def overlapped():
    """A small model's builds overlap too, as a large one's do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "FEWEST_NODES", 0)
        yield


@pytest.fixture(scope="session")
def own(tmp_path_factory):
    """Under a name that does not tell what it is."""
    if sys.platform == "win32":
        pytest.skip("The runner is built with a POSIX compiler.")
    path = tmp_path_factory.mktemp("a runner") / "mine"
    result = CliRunner().invoke(app, ["build-runner", "-o", str(path)])
    assert result.exit_code == 0, result.stderr
    return path


@pytest.fixture(scope="session")
def runners(own, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    compile_runner(folder / "both", Path(__file__).parent / "support" / "stock_runner.cpp")
    found = {"own": own}
    for name in ("executor_runner", "qnn_executor_runner"):
        built = os.environ.get(f"ETTAP_TEST_{name.upper()}", folder / "both")
        found[name] = Path(shutil.copy(built, folder / name))
    return found
