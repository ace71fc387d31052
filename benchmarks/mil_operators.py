"""Does the Core ML simulator give what coremltools' own operator tests expect of a Mac?

The tests are run from the installed wheel, with the simulator in place of `MLModel.predict`.
Upstream runs them in fp16, at a loose tolerance. Those that hold no fp16 value are also run in
fp32, at a tight one. A case counts if it predicts, and then for each operator of its program.
"""

import argparse
import gc
import os
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import pytest
import torch

from benchmarks.quiet import be_quiet
from ettap.backends.coreml.payload import function_of
from ettap.backends.coreml.simulator import OPERATORS, Simulator
from ettap.errors import NotSimulatedError

# No test of the MIL operators runs `ceil` or the logical ones; those of the PyTorch frontend do.
PLACES = (
    "mil/ops/tests",
    *(
        f"frontend/torch/test/test_torch_ops.py::Test{name}"
        for name in ("LogicalAnd", "LogicalOr", "LogicalXor", "LogicalNot")
    ),
    "frontend/torch/test/test_torch_ops.py::TestElementWiseUnary::test_elementwise_no_params",
)


class Oracle:
    """A pytest plugin."""

    def __init__(self, most: int) -> None:
        self.most, self.collected = most, 0
        self.outcomes: dict[str, tuple[str, set[str]]] = {}
        self._operators: set[str] = set()
        self._name = ""

    def predict(self, model: Any, data: dict[str, Any], state: Any = None) -> dict[str, Any]:
        spec = model.get_spec()
        if not spec.HasField("mlProgram"):
            pytest.skip("It is no ML program.")
        function = function_of(spec, model.weights_dir or "")
        types = {item.dtype for op in function.operations for item in op.outputs}
        if "precision='fp32'" in self._name and ("FLOAT16" in types or "16'>" in self._name):
            pytest.skip("No fp16 value meets the tolerance of fp32.")
        self._operators |= {op.kind for op in function.operations}
        loaded = {} if state is None else state
        simulator = loaded.get("model") or loaded.setdefault("model", Simulator(function))
        names = [item.name for item in function.inputs if not item.is_state]
        results = simulator.run([torch.tensor(numpy.array(data[n])) for n in names], watch=False)
        values = (numpy.atleast_1d(value.numpy()) for value, _ in results)
        return dict(zip(function.outputs, values, strict=True))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_test = defaultdict(list)
        for item in items:
            by_test[item.nodeid.partition("[")[0]].append(item)
        self.collected = len(items)
        items[:] = [item for name, cases in by_test.items() for item in self._some(name, cases)]

    def _some(self, name: str, cases: list[Any]) -> Iterator[pytest.Item]:
        """A seeded sample, and enough more that each parameter has each value in each precision."""
        seen = set[Any]()
        for index, case in enumerate(random.Random(name).sample(cases, len(cases))):
            given = getattr(getattr(case, "callspec", None), "params", {})
            precision = getattr(given.get("backend"), "precision", None)
            values = {(precision, key, repr(value)) for key, value in given.items()}
            if index < self.most or not values <= seen:
                seen |= values
                yield case

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._name = item.nodeid
        if (
            "precision='fp32'" in item.nodeid
            and "TestResample::test_builder_to_backend_smoke" in item.nodeid
        ):
            pytest.skip("It counts the casts to fp16.")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Iterator[Any]:
        report: Any = yield
        if call.when == "call" and self._operators and not report.skipped:
            is_refused = call.excinfo is not None and call.excinfo.errisinstance(NotSimulatedError)
            outcome = "refused" if is_refused else report.outcome
            self.outcomes[item.nodeid] = outcome, self._operators
            if outcome == "failed":
                said = " ".join(str(call.excinfo.value).split())[:300]
                print(f"\nFAILED {item.nodeid[:250]}\n  {said}", file=sys.__stderr__)
        self._operators = set()
        return report


def run(most: int, match: str = "", places: Sequence[str] = PLACES) -> Oracle:
    os.environ.update(PYMIL_TEST_TARGETS="mlprogram", INCLUDE_MIL_FP32_UNIT_TESTS="1")
    import coremltools
    from coremltools.converters.mil import testing_utils
    from coremltools.converters.mil.frontend.torch.test import testing_utils as torch_utils

    root, oracle = Path(testing_utils.__file__).parent, Oracle(most)
    tests = [str(root / place) for place in places]
    model = coremltools.models.MLModel
    with (
        mock.patch.object(testing_utils, "_IS_MACOS", True),
        mock.patch.object(torch_utils, "_IS_MACOS", True),
        mock.patch.object(coremltools.models.utils, "_macos_version", lambda: (26, 0)),
        mock.patch.object(model, "predict", lambda *args, **named: oracle.predict(*args, **named)),
        mock.patch.object(model, "make_state", lambda self: {}),
        mock.patch.object(gc, "collect", lambda *args: 0),  # Each conversion asks for one.
    ):
        settings = ["-c", os.devnull, f"--rootdir={root}", "-p", "no:cacheprovider"]
        quiet = ["-p", "no:terminal", "-W", "ignore", "--continue-on-collection-errors"]
        pytest.main([*tests, *settings, *quiet, "-k", match], [oracle])
    return oracle


def main() -> None:
    from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=16, help="seeded cases of each test function")
    parser.add_argument("--match", default="", help="as pytest's -k")
    options = parser.parse_args()
    be_quiet()
    torch.set_num_threads(1)
    oracle = run(options.most, options.match)
    found = oracle.outcomes.values()
    tests = {name.partition("[")[0] for name in oracle.outcomes}
    print(f"{oracle.collected} cases were collected. {len(found)} of {len(tests)} tests predicted:")
    print(dict(Counter(outcome for outcome, _ in found)))
    passed = Counter(op for outcome, ops in found if outcome == "passed" for op in ops)
    print(
        f"{len(OPERATORS)} operators. In no case that passed:", *sorted(OPERATORS - passed.keys())
    )
    claimed = (
        name
        for name, (o, ops) in oracle.outcomes.items()
        if o == "refused" and ops <= OPERATORS.keys()
    )
    print(
        "Refused for an argument or an index:", dict(Counter(n.partition("[")[0] for n in claimed))
    )
    print("Left out:", *sorted(SSAOpRegistry.core_ops.keys() - OPERATORS.keys() - {"const"}))
    sys.exit(any(outcome == "failed" for outcome, _ in found))


if __name__ == "__main__":
    main()
