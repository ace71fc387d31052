"""Trials through an executor, each made once."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor

from ettap._files import StrPath
from ettap.devtools.reduce.child import Outcome
from ettap.devtools.reduce.journal import Journal
from ettap.devtools.reduce.trial import Trials
from ettap.devtools.run.raw import to_bytes
from ettap.errors import EttapError, first_line
from ettap.partitioner_wrappers.wrapper import unwrapped

_MOST_WORKERS = 4


@dataclass(frozen=True)
class Schedule:
    trials: Trials
    executor: Executor
    width: int
    """How many trials are worth starting at once."""
    journal: Journal
    progress: Callable[[str], None]

    def outcomes(self, sets: Sequence[Set[str]]) -> list[Outcome]:
        missing = {frozenset(names) for names in sets if self.journal.get(names) is None}
        futures = {self.executor.submit(self.trials, names): names for names in missing}
        errors = []
        for future in as_completed(futures):
            if error := future.exception():
                errors.append(error)  # The others are still waited for, and kept.
            else:
                self.journal.add(futures[future], future.result())
                self.progress(f"Searching for the least that fails (trial {len(self.journal)})")
        if errors and isinstance(errors[0], EttapError | KeyboardInterrupt):
            raise errors[0]
        if errors:
            raise EttapError(
                f"A worker was lost ({first_line(errors[0])}). The finished trials are kept: "
                "start the search again to go on."
            ) from errors[0]
        return [outcome for names in sets if (outcome := self.journal.get(names))]


@contextlib.contextmanager
def scheduled(
    trials: Trials,
    progress: Callable[[str], None],
    *,
    executor: Any = None,
    workers: int | None = None,
    journal: StrPath | bool = False,
) -> Iterator[Schedule]:
    executor, width = checked_executor(executor, workers)
    search = _fingerprint(trials) if journal else ""
    with kept_journal(journal, search, trials.timeout) as kept, contextlib.ExitStack() as stack:
        if executor is None:  # Each of these threads only waits for the process of its trial.
            executor = stack.enter_context(ThreadPoolExecutor(width))
        yield Schedule(trials, executor, width, kept, progress)


def checked_executor(executor: Any, workers: int | None) -> tuple[Executor | None, int]:
    """And how many trials are worth starting at once."""
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise EttapError(f"workers is a number of processes, 1 or more; got {workers!r}.")
    if hasattr(executor, "get_executor"):  # A Dask client.
        executor = executor.get_executor(pure=False)
    if executor is not None and not isinstance(executor, Executor):
        raise EttapError(
            f"executor is a concurrent.futures.Executor or a Dask client, not {executor!r}."
        )
    local = min(_MOST_WORKERS, os.cpu_count() or 1)
    return executor, workers or (_MOST_WORKERS if executor else local)


@contextlib.contextmanager
def kept_journal(journal: StrPath | bool, search: str, timeout: float) -> Iterator[Journal]:
    """If `journal` is True it is kept in the user's cache, until the search has finished."""
    path = _in_cache(search) if journal is True else Path(journal) if journal else None
    yield Journal(path, search, timeout)
    if path and journal is True:
        path.unlink(missing_ok=True)


def _in_cache(search: str) -> Path | None:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ettap")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder / f"{search[:32]}.jsonl"


def _fingerprint(trials: Trials) -> str:
    """Of all that decides a trial's outcome, as far as it can be seen from here."""
    edge, criteria = trials.edge, trials.criteria
    inners = list(map(unwrapped, trials.lowering.partitioners))
    settings = (
        [version(name) for name in ("executorch", "torch")],
        [(type(p).__qualname__, getattr(p, "delegation_spec", None)) for p in inners],
        (criteria.tolerance, criteria.min_score, getattr(criteria.metric, "__qualname__", None)),
        trials.target.runner,
        *filter(None, [trials.precision, trials.is_simulated]),
        edge.graph_module.code,
    )
    digest = hashlib.sha256(repr(settings).encode())
    inputs = (value for call in trials.calls for value in call)
    for value in (*edge.state_dict.values(), *edge.constants.values(), *inputs):
        is_tensor = isinstance(value, Tensor)
        digest.update(
            to_bytes(value.detach(), range(value.dim())) if is_tensor else repr(value).encode()
        )
    return digest.hexdigest()
