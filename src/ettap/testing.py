"""For the test suites of backends."""

from ettap.devtools.conformance.checks import CheckResult, check_backend
from ettap.devtools.conformance.suite import BackendSuite

__all__ = ["BackendSuite", "CheckResult", "check_backend"]
