"""Keeping Python's garbage collector off torch's objects, of which there are about a million."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator

_YOUNG_OBJECTS = 10_000


def import_for_good(module: str) -> None:
    """Only for a process of ettap's own: no object that exists by now is ever collected."""
    if module in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def libraries_not_collected() -> Iterator[None]:
    """Lowering makes many objects, and each full collection would walk all of torch's too."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        young, *older = gc.get_threshold()
        stack.callback(gc.set_threshold, young, *older)
        gc.set_threshold(young and max(young, _YOUNG_OBJECTS))
        yield
