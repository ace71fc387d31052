"""Stepping in front of a function, under whatever name it was imported."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ettap import _upstream

Hook = Callable[[Callable[[], Any], dict[str, Any]], Any]
"""Is given the call, not yet made, and its arguments by name, which it may replace."""


def _trampoline(*args: Any, _ettap_hook: Any, **kwargs: Any) -> Any:
    return _ettap_hook(*args, **kwargs)


@contextlib.contextmanager
def intercepted(function: Any, hook: Hook) -> Iterator[None]:
    """The function's code is swapped, so that references which were taken earlier see it too."""
    function = _upstream.undecorated(function)
    code, defaults, signature = (
        function.__code__,
        function.__kwdefaults__,
        inspect.signature(function),
    )
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults

    def hooked(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)
        bound.apply_defaults()
        return hook(lambda: original(*bound.args, **bound.kwargs), bound.arguments)

    with mock.patch.object(function, "__signature__", signature, create=True):
        function.__code__, function.__kwdefaults__ = _trampoline.__code__, {"_ettap_hook": hooked}
        try:
            yield
        finally:
            function.__code__, function.__kwdefaults__ = code, defaults


def intercepted_method(
    owner: type, name: str, hook: Callable[..., Any]
) -> contextlib.AbstractContextManager[Any]:
    """For a compiled class. `hook` is given the call, not yet made, and then its arguments."""
    original = getattr(owner, name)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(functools.partial(original, *args, **kwargs), *args, *kwargs.values())

    return mock.patch.object(owner, name, hooked)
