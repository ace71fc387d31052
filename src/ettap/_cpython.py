"""What slows CPython down under torch: collecting a million objects, and growing a deep stack."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_YOUNG_OBJECTS = 10_000
_STACK_WORDS = 2**16


def on_a_roomy_stack(work: Callable[[], T]) -> T:
    """CPython keeps frames in blocks of 16 KiB, and frees a block as soon as it is empty.

    A hot call that happens to begin a block thus maps memory each time, which has doubled the time
    of a lowering. One huge frame gets a block with as much room again, for all the calls below it.
    """

    def call() -> T:
        return work()

    call.__code__ = call.__code__.replace(co_stacksize=_STACK_WORDS)
    return call()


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
