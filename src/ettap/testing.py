"""Assertions and checks for the test suites of models and backends."""

from ettap.conformance.assertion import assert_lowers_correctly
from ettap.conformance.checks import CheckResult, check_backend
from ettap.conformance.suite import BackendSuite

__all__ = ["BackendSuite", "CheckResult", "assert_lowers_correctly", "check_backend"]
