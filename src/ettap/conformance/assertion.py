"""An assertion for the test suite of a model or a backend."""

from collections.abc import Sequence
from typing import Any, Unpack

from ettap.api import diagnose
from ettap.errors import EttapError
from ettap.etrecord.arguments import calls_in
from ettap.jobs.job import AnyInputs, Options
from ettap.model.exported import Model
from ettap.report.report import Report


def assert_lowers_correctly(
    model: Model,
    inputs: AnyInputs = None,
    *,
    test_inputs: Sequence[tuple[Any, ...]] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Raise an `AssertionError`, whose message is the diagnosis, unless the verdict is "healthy".

    Args:
        inputs: What the model is exported with, and first run on.
        test_inputs: More calls, such as at other sizes of `dynamic_shapes`.
        options: Those of `diagnose`, among them `atol`, `rtol` and `first_output_only`.
    """
    __tracebackhide__ = True
    if test_inputs:
        if not isinstance(inputs, tuple | list):
            raise EttapError("test_inputs= follow `inputs`, so give those, as a tuple or a list.")
        inputs = [*calls_in(inputs), *calls_in(test_inputs)]
    report = diagnose(model, inputs, **options)
    if report.verdict != "healthy":
        raise AssertionError(str(report))
    return report
