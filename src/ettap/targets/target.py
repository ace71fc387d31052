"""Where programs run."""

from dataclasses import dataclass

from ettap.backends import Backend, known_backends
from ettap.errors import EttapError
from ettap.targets.host import has_runtime, require_runtime
from ettap.targets.runners import Command, Runner


@dataclass(frozen=True)
class Target:
    """Where programs run: a runner, or the installed runtime with simulators for some backends."""

    runner: Runner | None = None
    timeout: float | None = None
    simulated: frozenset[str] = frozenset()
    """The ids of those backends."""
    wide_sums: frozenset[str] = frozenset()
    """The ids of the backends that a probe has seen sum fp16 products in fp32."""

    @staticmethod
    def of(
        runner: Command | None,
        timeout: float | None,
        simulate: bool | None,
        device: str | None = None,
    ) -> "Target":
        """By default a backend is simulated if there is neither a runner nor its runtime."""
        is_elsewhere = bool(runner) or device is not None
        if is_elsewhere and simulate:
            raise EttapError("A program is simulated or given to a runner. Ask for one of the two.")
        if is_elsewhere or simulate is False:
            return Target(Runner(runner, device) if is_elsewhere else None, timeout)
        able = (backend for backend in known_backends() if backend.simulator)
        chosen = (backend.backend_id for backend in able if simulate or not has_runtime(backend))
        return Target(timeout=timeout, simulated=frozenset(chosen))

    @property
    def device(self) -> str:
        """A phone's model and driver."""
        return self.runner.phone.description if self.runner and self.runner.phone else ""

    def in_simulation(self) -> "Target":
        return Target.of(None, self.timeout, True)

    def require(self, backend: Backend) -> None:
        if backend.backend_id in self.simulated:
            backend.set_up()
        elif self.runner is None:
            require_runtime(backend)
