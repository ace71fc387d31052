"""The checks of `ettap check-backend`, as a test class."""

from typing import ClassVar
from unittest import SkipTest

from ettap.backends import Backend
from ettap.conformance.checks import CHECKS, ConformanceChecks
from ettap.targets.runners import Command


class BackendSuite:
    """The checks as tests. Subclass it in a pytest file, under a name that starts with `Test`::

    class TestMyBackend(ettap.testing.BackendSuite):
        backend = MY_BACKEND  # Or a registered name.
        runner = None  # Or a command template.
    """

    backend: ClassVar[str | Backend]
    runner: ClassVar[Command | None] = None
    _kit: ClassVar[ConformanceChecks]

    @classmethod
    def setup_class(cls) -> None:
        cls._kit = ConformanceChecks(cls.backend, cls.runner)

    def _require(self, name: str) -> None:
        result = self._kit.check(name)
        if result.status == "skipped":
            raise SkipTest(result.detail)
        if result.status == "failed":
            raise AssertionError(f"{CHECKS[name]}: no; {result.detail}")

    def test_taps_arrive(self) -> None:
        self._require("arrival")

    def test_taps_are_in_order(self) -> None:
        self._require("order")

    def test_taps_have_the_right_layout(self) -> None:
        self._require("layout")

    def test_taps_have_the_right_dtype(self) -> None:
        self._require("dtype")

    def test_taps_have_the_right_values(self) -> None:
        self._require("values")

    def test_taps_leave_results_alone(self) -> None:
        self._require("results")

    def test_taps_leave_operators_alone(self) -> None:
        self._require("operators")

    def test_rules_know_every_fusion(self) -> None:
        self._require("fusions")
