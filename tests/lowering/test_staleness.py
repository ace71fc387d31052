"""Each change that can decide a build must give another key, or none."""

import contextlib
import copy
import os
import time

import pytest
import torch
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.operators import node_visitor, op_leaky_relu
from executorch.backends.xnnpack.partition.config.generic_node_configs import TanhConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.pass_base import PassResult
from executorch.exir.passes import MemoryPlanningPass
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap._files import scratch
from ettap.api import _opened
from ettap.lowering.cache import BuildCache, _surroundings
from ettap.lowering.content_hash import ContentHash, UnhashableError
from ettap.lowering.tapped import TapRequest
from ettap.workers import serializer
from tests.support.nets import Counter, Function, mlp

pytestmark = pytest.mark.slow


def key(model, inputs, **options):
    with _opened(model, inputs, options) as job:
        cache = BuildCache.of(job.lowering)
        return cache and cache._name(TapRequest())


def test_only_the_values_of_the_inputs_may_differ():
    model, (x,) = mlp()

    assert key(model, (x,)) == key(copy.deepcopy(model), (x + 1,)) is not None


def test_each_change_of_the_model_counts():
    model, (x,) = mlp()

    def changed(change):
        change(twin := copy.deepcopy(model))
        return twin

    def one_bit(twin):
        twin.last.weight.data.view(torch.int32)[-1, -1] ^= 1

    def other_layout(twin):
        twin.first.weight.data = twin.first.weight.data.T.contiguous().T

    renamed = nn.Sequential(*copy.deepcopy(model).children()).eval()
    keys = [
        key(model, (x,)),
        *(key(changed(change), (x,)) for change in (one_bit, other_layout)),
        key(changed(lambda twin: setattr(twin, "act", nn.Sigmoid())), (x,)),
        key(renamed, (x,)),
        key(model, (x[:2],)),
        key(model, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=8)},)),
        key(model, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=9)},)),
        key(copy.deepcopy(model).half(), (x.half(),)),
        *(key(Function(lambda self, x, by=by: x * by), (x,)) for by in (1, 1.0, 0.0, -0.0)),
    ]
    counter = Counter(0)
    for _ in range(2):
        keys.append(key(counter, (x[:2, :4],)))
        counter.total += 1

    assert len({each for each in keys if each}) == len(keys)


def test_each_change_of_the_settings_counts(monkeypatch):
    model, inputs = mlp()
    planner = MemoryPlanningPass(alloc_graph_input=False)
    settings = [
        {},
        {"partitioner": XnnpackPartitioner(per_op_mode=True)},
        {"partitioner": XnnpackPartitioner(configs=[TanhConfig])},
        {"partitioner": [XnnpackPartitioner(), XnnpackPartitioner()]},
        *(
            {"partitioner": ettap.ExcludingPartitioner(XnnpackPartitioner(), ettap.taps.modules(m))}
            for m in ("first", "last")
        ),
        {"backend_config": ExecutorchBackendConfig()},
        {"backend_config": ExecutorchBackendConfig(memory_planning_pass=planner)},
    ]
    keys = [key(model, inputs, **each) for each in settings]
    monkeypatch.setenv("ANY_VARIABLE", "1")
    keys.append(key(model, inputs))

    assert len({each for each in keys if each}) == len(keys)


def test_a_value_that_is_set_in_a_library_counts(monkeypatch):
    model, inputs = mlp()
    keys, visitors = [key(model, inputs)], node_visitor._node_visitor_dict
    monkeypatch.setitem(visitors, "aten.tanh.default", visitors["aten.sigmoid.default"])
    monkeypatch.setattr(visitors["aten.tanh.default"], "target", "aten.tanh.default")
    keys.append(key(model, inputs))

    assert keys[0] != keys[1] and None not in keys


def test_a_closure_of_an_installed_package_gives_no_old_verdict(monkeypatch):
    vendor = {"__name__": "vendor", "__file__": "/site-packages/vendor.py", "op": op_leaky_relu}
    source = "with_slope = lambda s, made=op.XNNLeakyReLU: lambda **f: made(**f | {KEY: s})"
    vendor["KEY"] = "negative_slope"
    exec(compile(source, vendor["__file__"], "exec"), vendor)
    model, inputs = mlp(leak=nn.LeakyReLU(0.25))

    def verdict(slope):
        monkeypatch.setattr(op_leaky_relu, "XNNLeakyReLU", vendor["with_slope"](slope))
        return ettap.diagnose(model, inputs).verdict

    assert [verdict(0.25), verdict(0.75), verdict(0.25)] == ["healthy", "faulty", "healthy"]


def test_a_build_under_autocast_is_not_used_without():
    exported = torch.export.export(*mlp())
    with torch.autocast("cpu", torch.bfloat16), contextlib.suppress(ettap.EttapError):
        ettap.diagnose(exported)

    assert ettap.diagnose(exported).verdict == "healthy"


def test_one_visitor_in_place_of_another_is_not_hidden_by_a_healthy_build(monkeypatch):
    model, inputs = mlp()
    assert ettap.diagnose(model, inputs).verdict == "healthy"
    visitors = node_visitor._node_visitor_dict

    with monkeypatch.context() as patch:
        sigmoid = visitors["aten.sigmoid.default"]
        patch.setattr(visitors["aten.tanh.default"], "define_node", sigmoid.define_node)
        swapped = ettap.diagnose(model, inputs)
    with planted(Fault("last", "weight", 0.1)):
        wrong = ettap.diagnose(model, inputs)
    again = ettap.diagnose(model, inputs)

    assert [[c.module for c in r.culprits] for r in (swapped, wrong, again)] == [
        *(["act"], ["last"], [])
    ]


class Own(XnnpackPartitioner):
    pass


@torch.library.custom_op("ettap_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def test_nothing_is_kept_where_the_users_code_takes_part(monkeypatch):
    """It could read a file, a clock or anything else."""
    model, inputs = mlp()

    def own(given):
        return (
            PassResult(given, False)
            if isinstance(given, torch.fx.GraphModule)
            else "tanh" in given.name
        )

    excluding = ettap.ExcludingPartitioner(XnnpackPartitioner(), own)
    assert key(model, inputs, backend_config=ExecutorchBackendConfig(passes=[own])) is None
    assert key(model, inputs, partitioner=Own()) is None
    assert key(model, inputs, partitioner=excluding) is None
    assert key(Function(lambda self, x: twice(x)), inputs) is None
    for patch in (
        lambda on: on.setattr(xnnpack_preprocess.XnnpackBackend, "mine", staticmethod(own), False),
        lambda on: on.setitem(node_visitor._node_visitor_dict, "mine", own),
        lambda on: on.setattr(
            node_visitor._node_visitor_dict["aten.elu.default"], "define_node", own
        ),
    ):
        with monkeypatch.context() as on:
            patch(on)
            assert key(model, inputs) is None
    assert key(model, inputs) is not None


def test_a_library_that_was_edited_while_this_process_ran_is_unknown(tmp_path, monkeypatch):
    """Its code in memory may be older than its files."""
    (tmp_path / "a_backend").mkdir()
    (tmp_path / "a_backend" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(UnhashableError, match="has changed"):
        _surroundings(("a_backend",))


def test_a_library_that_was_edited_before_counts(tmp_path, monkeypatch):
    (tmp_path / "a_backend").mkdir()
    (file := tmp_path / "a_backend" / "table.txt").write_text("1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("psutil.Process.create_time", lambda self: time.time() + 60)
    before, stat = _surroundings(("a_backend",)), file.stat()

    time.sleep(0.02)
    file.write_text("2")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    assert _surroundings(("a_backend",)) != before


DATA = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.text("a', ", max_size=2),
    lambda parts: (
        st.lists(parts, max_size=2)
        | st.tuples(parts)
        | st.dictionaries(st.integers(0, 1), parts, max_size=2)
    ),
    max_leaves=4,
)


@given(st.lists(DATA, min_size=20, max_size=20))
def test_plain_data_has_one_identity_only_with_its_equal(values):
    identities = {(str(ContentHash(()).with_(value)), repr(value)) for value in values}

    assert len(identities) == len(dict(identities)) == len({text for _, text in identities})


@given(st.integers(0, 3), st.integers(0, 3), st.sampled_from([torch.bfloat16, torch.int8]))
def test_tensors_are_unpacked_onto_the_readers_own_weights(rows, start, dtype):
    def weights():
        whole = torch.arange(rows * 4).to(dtype).view(rows, 4)
        return [nn.Parameter(whole, requires_grad=False), whole[:, start:].T]

    ours, theirs, made = weights(), weights(), torch.arange(rows).to(dtype)
    with scratch() as folder:
        serializer.dump([*ours, made], folder / "file", ours)
        *found, copied = serializer.load(folder / "file", theirs)

    assert torch.equal(copied, made)
    assert [(type(x), x.data_ptr(), x.shape, x.stride()) for x in found] == [
        (type(x), x.data_ptr(), x.shape, x.stride()) for x in theirs
    ]
