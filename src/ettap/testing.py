"""For the test suites of models and backends."""

from ettap.devtools.conformance.assertion import assert_lowers_correctly
from ettap.devtools.conformance.checks import CheckResult, check_backend
from ettap.devtools.conformance.suite import BackendSuite

__all__ = ["BackendSuite", "CheckResult", "assert_lowers_correctly", "check_backend"]
