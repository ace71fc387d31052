"""The functions of torch, torchao and ExecuTorch that are watched, and how ettap steps in front.

Nothing is imported for that: a function is hooked when its module arrives. The hooks are in place
only while there is a listener.
"""

import contextlib
import contextvars
import functools
import inspect
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from ettap._cpython import on_a_roomy_stack

Call = Callable[[], Any]
Listener = Callable[[str, Call, dict[str, Any]], Any]
"""Is given the event, the call that is not yet made, and its arguments, which it may replace.

It returns the call's result. A compiled method's arguments are a tuple under "positional".
"""

_RUNTIME = "executorch.extension.pybindings.portable_lib"
_EVENTS = {
    "torch.library": {"Library.impl": "kernel"},
    "torch.serialization": {"save": "save"},
    "torch.fx": {"GraphModule.__deepcopy__": "copy"},
    "torch.export": {"export": "export", "ExportedProgram.module": "unlift", "save": "save"},
    "torchao.quantization": {"quantize_": "quantize"},
    "torchao.quantization.pt2e.quantize_pt2e": {
        "prepare_pt2e": "prepare",
        "prepare_qat_pt2e": "prepare_for_training",
        "convert_pt2e": "convert",
    },
    "executorch.exir": {
        "to_edge": "to_edge",
        "to_edge_transform_and_lower": "to_edge_and_lower",
        "EdgeProgramManager.transform": "transform",
        "EdgeProgramManager.to_backend": "to_backend",
        "EdgeProgramManager.to_executorch": "to_executorch",
    },
    "executorch.exir.backend.backend_api": {"to_backend": "whole_to_backend"},
    "executorch.exir.lowered_backend_module": {"LoweredBackendModule.program": "whole_to_program"},
    _RUNTIME: {
        **dict.fromkeys(("ExecuTorchModule.__call__", "ExecuTorchModule.forward"), "run_forward"),
        "ExecuTorchModule.run_method": "run_named",
        **{f"ExecuTorchMethod.{name}": "run" for name in ("__call__", "call", "set_inputs")},
        **dict.fromkeys(("ExecuTorchMethod.execute", "ExecuTorchProgram.load_method"), "load"),
    },
}

_LOCK, _INSTALLED = threading.RLock(), contextlib.ExitStack()
_LISTENERS: list[Listener] = []
_DEAF = contextvars.ContextVar[tuple[Listener, ...]]("listeners that are passed over", default=())


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with _LOCK:
        if not _LISTENERS:
            _INSTALLED.callback(sys.meta_path.remove, finder := _HookingFinder())
            sys.meta_path.insert(0, finder)
            for name in filter(sys.modules.get, _EVENTS):
                _hook(name)
        _LISTENERS.append(listener)
    try:
        yield
    finally:
        with _LOCK:
            _LISTENERS.remove(listener)
            if not _LISTENERS:
                _INSTALLED.close()


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """The listeners that there are now hear nothing of the block: it is ettap's own work."""
    token = _DEAF.set(tuple(_LISTENERS))
    try:
        yield
    finally:
        _DEAF.reset(token)


def _told(event: str, call: Call, arguments: dict[str, Any]) -> Any:
    for listener in (each for each in [*_LISTENERS] if each not in _DEAF.get()):
        call = functools.partial(listener, event, call, arguments)
    return on_a_roomy_stack(call)


class _HookingFinder:
    """An import finder that hooks a module as soon as it has run."""

    def find_spec(self, name: str, *place: Any) -> Any:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :] if name in _EVENTS else ()
        spec: Any = next(filter(None, (finder.find_spec(name, *place) for finder in others)), None)

        def run_and_hook(module: types.ModuleType) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            with _LOCK:
                if _LISTENERS:
                    _hook(name)

        if spec is not None:
            spec.loader.exec_module = run_and_hook
        return spec


def _hook(module: str) -> None:
    for path, event in _EVENTS[module].items():
        function = operator.attrgetter(path)(sys.modules[module])
        if module == _RUNTIME:
            _hook_compiled(
                getattr(sys.modules[module], path.split(".")[0]), path.split(".")[1], event
            )
        else:
            _hook_function(
                function.dispatch(str) if hasattr(function, "dispatch") else function, event
            )


def _trampoline(*args: Any, _ettap_hook: Any, **kwargs: Any) -> Any:
    return _ettap_hook(*args, **kwargs)


def _hook_function(function: Any, event: str) -> None:
    """The function's code is swapped, so that references which were taken earlier see it too."""
    function = undecorated(function)
    code, defaults = function.__code__, function.__kwdefaults__
    signature = inspect.signature(function)
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults

    def hooked(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)
        bound.apply_defaults()
        return _told(event, lambda: original(*bound.args, **bound.kwargs), bound.arguments)

    def restore() -> None:
        function.__code__, function.__kwdefaults__ = code, defaults
        del function.__signature__

    function.__signature__ = signature
    function.__code__, function.__kwdefaults__ = _trampoline.__code__, {"_ettap_hook": hooked}
    _INSTALLED.callback(restore)


def _hook_compiled(owner: type, name: str, event: str) -> None:
    original = getattr(owner, name)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, *args, **kwargs)
        return _told(event, call, {"positional": (*args, *kwargs.values())})

    _INSTALLED.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, hooked)


def undecorated(function: Any) -> Any:
    """The function that does the work. ExecuTorch's logging decorator leaves no `__wrapped__`."""
    function = inspect.unwrap(function)
    inner = inspect.getclosurevars(function).nonlocals.get("func")
    return undecorated(inner) if inner else function
