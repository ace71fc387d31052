"""Work in a forked process with a time limit, so that a crash or a hang is a result."""

import faulthandler
import gc
import json
import logging
import os
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NoReturn

import torch

from ettap.devtools.run.host import ending, failure, last_lines
from ettap.errors import EttapError, NotSimulatedError, Stage, StageError

_TRIES = 3
_FROM_OUTSIDE = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}


@dataclass(frozen=True)
class Outcome:
    kind: Stage | Literal["passed", "wrong"]
    message: str = ""
    time_limit: float | None = None
    """Set if that ran out."""

    @property
    def is_unknown(self) -> bool:
        """Whether it has passed only as far as a simulator could go."""
        return self.message.startswith(NotSimulatedError.PREFIX)

    @property
    def gist(self) -> str:
        """The message without the names and numbers that change from one lowering to the next."""
        return re.sub(r"\S*\d\S*", "", self.message.partition("\n")[0])


def in_child(work: Callable[[Path], Outcome], timeout: float) -> Outcome:
    """`work` gets a scratch folder. To be killed from outside is no result, so it starts again."""
    for _ in range(_TRIES):
        with tempfile.TemporaryDirectory(prefix="ettap-") as name:
            folder = Path(name)
            if (child := os.fork()) == 0:
                _be_the_child(work, folder, timeout)
            try:
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            except BaseException:
                os.kill(child, signal.SIGKILL)
                raise
            if status == -signal.SIGINT:
                raise KeyboardInterrupt
            if status not in _FROM_OUTSIDE:
                return _outcome(folder, None if status == -signal.SIGALRM else status, timeout)
    raise EttapError(
        f"A trial was killed {_TRIES} times, perhaps for lack of memory. Use fewer workers."
    )


def _be_the_child(work: Callable[[Path], Outcome], folder: Path, timeout: float) -> NoReturn:
    try:
        # The child keeps its own time, so it ends even if it hangs after its parent has died.
        for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout)
        faulthandler.disable()
        gc.freeze()  # Or collecting would copy most of the parent's memory.
        torch.set_num_threads(1)  # OpenMP's threads do not outlive a fork.
        with open(folder / "log", "wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        logging.disable(logging.CRITICAL)
        warnings.simplefilter("ignore")
        try:
            with torch.no_grad():
                answer = asdict(work(folder))
        except StageError as error:
            answer = asdict(Outcome(error.stage, error.said))
        except NotSimulatedError as error:
            answer = asdict(Outcome("passed", str(error)))
        except Exception as error:
            answer = {
                "error": str(error) if isinstance(error, EttapError) else traceback.format_exc()
            }
        (folder / "outcome").write_text(json.dumps(answer))
    finally:
        os._exit(0)


def _outcome(folder: Path, status: int | None, timeout: float) -> Outcome:
    if status == 0 and (folder / "outcome").exists():
        answer = json.loads((folder / "outcome").read_text())
        if "error" in answer:
            raise EttapError(f"A trial could not be made: {answer['error']}")
        return Outcome(**answer)
    limit = timeout if status is None else None
    if (folder / "stage").exists():
        error = failure(folder, status, timeout)
        return Outcome(error.stage, error.said, limit)
    said = [*last_lines(folder / "log"), f"It {ending(status, timeout)}."]
    return Outcome("lowering", "\n".join(said), limit)
