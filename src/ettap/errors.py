"""What ettap raises and warns."""

from typing import Literal, NamedTuple

__all__ = [
    "EttapError",
    "EttapWarning",
    "MissingTapError",
    "NoRuntimeError",
    "NotSimulatedError",
    "RunError",
    "RuntimeNotInstalledError",
    "SetUpError",
]

Stage = Literal["lowering", "load", "execute"]


class EttapError(Exception):
    """Something that the caller can mend. The message gives the cause and the way out."""


class SetUpError(EttapError):
    """A program does not lower, load or run, and the reason lies outside the program.

    A package, a kernel library or a toolchain is missing, the runner fails on any program, or
    the backend cannot bear the taps. The message says which, and what to install or choose.
    """


class MissingTapError(EttapError):
    """A tap was asked for, and no instruction of the program puts its value out.

    The usual cause is a list of partitioners in which the one that took the node is not wrapped.
    Wrap it too, or narrow the selector.
    """


class CannotLowerError(EttapError):
    """A further build is needed, and the recording's code cannot be used.

    That code runs only if this account made the file, or with `trust=True` (`--trust`); and only
    with the versions of Python, torch and ExecuTorch that wrote it.
    """


class NodeAtHand(NamedTuple):
    """A node that the code which raised an error was busy with."""

    name: str
    module: str
    operators: tuple[str, ...]
    is_in_a_backend: bool


class ErrorSite(NamedTuple):
    """What the frames of an error in lowering give away. None of it is proof."""

    is_in_a_backend: bool
    """Whether a backend was compiling a partition."""
    partition: tuple[str, ...]
    """The operators of that partition."""
    nodes: tuple[NodeAtHand, ...]
    """The likeliest first."""


class StageError(EttapError):
    """A program could not be made or run.

    Attributes:
        stage: "lowering", "load" or "execute".
        said: The backend's or the runtime's own words.
        site: Where it arose, if it was an exception in lowering.
    """

    site: ErrorSite | None = None

    def __init__(self, message: str, stage: Stage = "execute", said: str = "") -> None:
        super().__init__(message)
        self.stage = stage
        self.said = said or message


class RunError(StageError):
    """The runtime refused the program, failed in it, crashed or ran out of time.

    The message ends with the runtime's own last words.
    """


class NoRuntimeError(EttapError):
    """The program needs a backend that the installed runtime does not have.

    It can still be run elsewhere, through a runner: see docs/devices.md.
    """


class RuntimeNotInstalledError(NoRuntimeError):
    """A `NoRuntimeError` that is known before any run. It is given a backend's title and hint."""

    @property
    def backend(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return f"The installed runtime does not have {self.backend}. {self.args[1]}"


class NotSimulatedError(EttapError):
    """A simulator has met something that it does not know. It is given the name of that."""

    PREFIX = "The simulator does not cover"

    def __str__(self) -> str:
        return f"{self.PREFIX} {self.args[0]}. Run the program on the backend's own runtime."


class NoSpaceError(EttapError):
    """The temporary folder is full. It is given the name of that."""

    def __str__(self) -> str:
        return (
            f"There is no space left for temporary files in {self.args[0]!r}. Free some, or set "
            "TMPDIR to a folder that has room for a few times the model and its taps."
        )


class EttapWarning(UserWarning):
    """ettap did something other than what was asked, or knows of a limit that applies."""


def innermost(error: BaseException) -> BaseException:
    """Graph passes wrap the errors that they meet."""
    return innermost(error.__cause__) if error.__cause__ else error


def first_line(error: BaseException) -> str:
    """Another library's error in a few words."""
    error = innermost(error)
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
