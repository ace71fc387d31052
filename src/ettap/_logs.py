"""Keeping upstream's log lines from the user."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def logs_hidden(up_to: int = logging.CRITICAL) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, up_to))
    try:
        yield
    finally:
        logging.disable(before)
