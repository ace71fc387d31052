"""The outcome of work in a worker, where a crash or a hang is a result."""

import errno
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from ettap._files import is_out_of_space, scratch
from ettap._processes import is_from_outside
from ettap.errors import (
    EttapError,
    NoSpaceError,
    NotSimulatedError,
    RuntimeNotInstalledError,
    Stage,
    StageError,
)
from ettap.targets.host import failure
from ettap.workers.pool import LOWERING, isolated, last_lines
from ettap.workers.shared_value import NotSentError, SharedValue, opened

_TRIES = 3
_DIED = re.compile(r"^It (crashed with .*|did not finish within .*|failed)\.\Z", re.MULTILINE)


class TrialError(EttapError):
    """A trial could not be run."""


@dataclass(frozen=True)
class Outcome:
    """How a trial ended: it passed, gave wrong outputs, or failed at a stage."""

    kind: Stage | Literal["passed", "wrong"]
    message: str = ""
    time_limit: float | None = None
    """Set if that ran out."""

    @property
    def is_unknown(self) -> bool:
        """Whether it has passed only as far as a simulator could go."""
        return self.message.startswith(NotSimulatedError.PREFIX)

    @property
    def is_fatal(self) -> bool:
        """Whether its lowering has crashed or hung, and so would take any process with it."""
        return self.kind == "lowering" and bool(_DIED.search(self.message))

    @property
    def effect(self) -> str:
        """For a culprit that has this outcome."""
        if self.kind == "wrong":
            return f"with it {self.message[:1].lower()}{self.message[1:].removesuffix('.')}"
        step = "lower" if self.kind == "lowering" else self.kind
        return f"there are no outputs, since the program does not {step}"

    @property
    def gist(self) -> str:
        """The message without the names and numbers that change from one lowering to the next."""
        return re.sub(r"\S*\d\S*", "", self.message.partition("\n")[0])


def outcome_of(work: Callable[[], Outcome]) -> Outcome:
    """In this very process."""
    try:
        with torch.no_grad():
            return work()
    except StageError as error:
        return Outcome(error.stage, error.said)
    except (NotSimulatedError, RuntimeNotInstalledError) as error:  # It has lowered.
        return Outcome("passed", str(error))
    except NoSpaceError:
        raise
    except Exception as error:
        if is_out_of_space(error):
            raise
        said = str(error) if isinstance(error, EttapError) else traceback.format_exc()
        raise TrialError(f"A trial could not be made: {said}") from error


def in_worker(work: Callable[[Any], Outcome], shared: SharedValue, timeout: float) -> Outcome:
    """`work` gets the shared value. If it is killed from outside, it starts again."""
    for _ in range(_TRIES):
        with scratch() as folder:
            ended = isolated(
                partial(_answer, work, shared.path), shared.imports, folder, timeout, LOWERING
            )
            if isinstance(ended.result, Exception):
                raise ended.result
            if isinstance(ended.result, Outcome):
                return ended.result
            if ended.status is not None and is_from_outside(ended.status):
                continue
            limit = timeout if ended.status is None else None
            if (folder / "stage").exists():
                error = failure(folder, ended, timeout)
                return Outcome(error.stage, error.said, limit)
            said = [*last_lines(folder / "log"), f"It {ended.words(timeout)}."]
            return Outcome("lowering", "\n".join(said), limit)
    raise EttapError(
        f"A trial was killed {_TRIES} times, perhaps for lack of memory. Use fewer workers."
    )


def _answer(work: Callable[[Any], Outcome], path: Path) -> Outcome | Exception:
    try:
        with opened(path) as value:
            return outcome_of(partial(work, value))
    except NoSpaceError as error:  # Its folder is the worker's own.
        raise OSError(errno.ENOSPC, str(error)) from None
    except (EttapError, NotSentError) as error:
        return error
