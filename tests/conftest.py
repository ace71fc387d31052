import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# Without this variable, ExecuTorch's Qualcomm backend would download an SDK.
os.environ.setdefault("QNN_SDK_ROOT", "")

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
