import pytest
import torch

import ettap
from benchmarks.faults import Fault, planted
from tests.support.lowering import lower_tapped
from tests.support.nets import mlp


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    torch.manual_seed(0)
    model, inputs = mlp()
    with planted(Fault("first")):
        program = lower_tapped(model, inputs)
    record = tmp_path_factory.mktemp("faulty") / "m.etrecord"
    ettap.save_etrecord(program, record, inputs)
    return program, inputs, record
