"""Where programs run."""

from dataclasses import dataclass

from ettap.backends import Backend, known_backends
from ettap.devtools.run.command import Command, Template
from ettap.devtools.run.host import has_runtime, require_runtime
from ettap.errors import EttapError


@dataclass(frozen=True)
class Target:
    """Through a runner; or else on the installed runtime, with simulators for some backends."""

    runner: Command | None = None
    timeout: float | None = None
    simulated: frozenset[str] = frozenset()
    """The ids of those backends."""

    @staticmethod
    def of(runner: Template | None, timeout: float | None, simulate: bool | None) -> "Target":
        """By default a backend is simulated if there is neither a runner nor its runtime."""
        if runner and simulate:
            raise EttapError("A program is simulated or given to a runner. Ask for one of the two.")
        if runner or simulate is False:
            return Target(Command(runner) if runner else None, timeout)
        able = (backend for backend in known_backends() if backend.simulator)
        chosen = (backend.backend_id for backend in able if simulate or not has_runtime(backend))
        return Target(timeout=timeout, simulated=frozenset(chosen))

    def in_simulation(self) -> "Target":
        return Target.of(None, self.timeout, True)

    def require(self, backend: Backend) -> None:
        if backend.backend_id in self.simulated:
            backend.set_up()
        elif self.runner is None:
            require_runtime(backend)
