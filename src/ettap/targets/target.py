"""Where programs run."""

from dataclasses import dataclass, field, replace

from executorch.exir import schema

from ettap.backends import Backend, backend_for, backend_of_kernel, known_backends
from ettap.errors import EttapError, RuntimeNotInstalledError
from ettap.report.words import listed
from ettap.targets.emulator import COMMONEST, CORES, EVERY_CORE
from ettap.targets.host import has_runtime, require_runtime
from ettap.targets.results import HalfPrecision
from ettap.targets.runners import Command, Runner


@dataclass(frozen=True)
class Target:
    """Where programs run: a runner, or the installed runtime with simulators for some backends."""

    runner: Runner | None = None
    timeout: float | None = None
    simulated: frozenset[str] = frozenset()
    """The ids of those backends."""
    half_precision: HalfPrecision = field(default_factory=HalfPrecision)
    is_as_in_apps: bool = True
    """Whether the installed runtime gets each backend's `app_options`."""
    cores: tuple[tuple[str, "Target"], ...] = ()
    """If it stands for several emulated cores: each of them. By itself it is the commonest."""
    namesakes: tuple[tuple[str, str], ...] = ()
    """Each id in a program that stands for another backend than its own, and that one's id."""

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
        if device is not None and (device := _checked(device)) == EVERY_CORE:
            cores = {name: Target(Runner(runner, name), timeout) for name in CORES}
            return replace(cores[COMMONEST], cores=tuple(cores.items()))
        if is_elsewhere or simulate is False:
            return Target(Runner(runner, device) if is_elsewhere else None, timeout)
        able = (backend for backend in known_backends() if backend.simulator or backend.kernels)
        chosen = (backend.backend_id for backend in able if simulate or not has_runtime(backend))
        return Target(timeout=timeout, simulated=frozenset(chosen))

    @property
    def device(self) -> str:
        """A phone's model and driver, or the cores that are emulated."""
        if self.runner and self.runner.core:
            names = [name for name, _ in self.cores] or [self.runner.core.name]
            return f"the {listed(names)}, emulated by QEMU"
        return self.runner.phone.description if self.runner and self.runner.phone else ""

    @property
    def may_lack_kernels(self) -> bool:
        """A runner of the user's may have been built with only some of the portable kernels."""
        return self.runner is not None and not self.runner.is_of_the_wheel

    def as_one(self, command: str) -> "Target":
        """Itself, for a command that has no result for several cores."""
        if self.cores:
            raise EttapError(f"{command} takes one core at a time: {', '.join(CORES)}.")
        return self

    def in_simulation(self) -> "Target":
        return Target.of(None, self.timeout, True)

    def backends_of(self, plan: schema.ExecutionPlan) -> list[Backend]:
        """Those of its delegates, and those whose kernels are simulated."""
        ids = dict.fromkeys(dict(self.namesakes).get(d.id, d.id) for d in plan.delegates)
        libraries = filter(None, (backend_of_kernel(each.name) for each in plan.operators))
        ids |= dict.fromkeys(b.backend_id for b in libraries if b.backend_id in self.simulated)
        return list(map(backend_for, ids))

    def lack_for(self, plan: schema.ExecutionPlan) -> RuntimeNotInstalledError | None:
        """Why it cannot run this at all, if so."""
        try:
            for backend in self.backends_of(plan):
                self.require(backend)
        except RuntimeNotInstalledError as error:
            return error
        return None

    def require(self, backend: Backend) -> None:
        if backend.backend_id in self.simulated:
            backend.set_up()
        elif self.runner is None and not backend.kernels:  # Loading tells if those are there.
            require_runtime(backend)


def _checked(device: str) -> str:
    """In its own spelling: "Cortex-A76" and "a76" are "cortex-a76"."""
    kind, _, serial = str(device).strip().partition(":")
    if kind.lower() == "adb":
        return f"adb:{serial}"
    letters = "".join(filter(str.isalnum, str(device).lower())).removeprefix("cortex")
    if found := next((n for n in (*CORES, EVERY_CORE) if n.removeprefix("cortex-") == letters), ""):
        return found
    raise EttapError(
        f"A device is `adb`, or `adb:SERIAL` for one of several; or an emulated core: "
        f"{', '.join(CORES)}, or {EVERY_CORE} for all three. Got {device!r}."
    )
