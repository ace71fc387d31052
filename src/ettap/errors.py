"""What ettap raises and warns."""

__all__ = ["EttapError", "EttapWarning", "MissingTapError", "NoRuntimeError", "RunError"]


class EttapError(Exception):
    """Something that the caller can mend. The message gives the cause and the way out."""


class MissingTapError(EttapError):
    """A tap was asked for, and no instruction of the program puts its value out.

    The usual cause is a list of partitioners in which the one that took the node is not wrapped.
    Wrap it too, or narrow the selector.
    """


class RunError(EttapError):
    """The runtime refused the program, failed in it, crashed or ran out of time.

    The message ends with the runtime's own last words.
    """


class NoRuntimeError(EttapError):
    """The program needs a backend that the installed runtime does not have.

    It can still be run elsewhere, through a runner: see docs/devices.md.
    """


class EttapWarning(UserWarning):
    """ettap did something other than what was asked, or knows of a limit that applies."""


def first_line(error: BaseException) -> str:
    """Another library's error in a few words. Passes wrap theirs, so the innermost is taken."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
