"""Vela, the compiler for Ethos-U. Nothing but an NPU reads the command stream that it writes."""

import contextlib
import io
import weakref
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ettap import _upstream
from ettap._files import scratch
from ettap.errors import EttapError, NotSimulatedError

_ARTIFACTS = "debug_artifact_path"
_SOURCES = weakref.WeakKeyDictionary[Any, bytes]()


def checked_chip(name: str) -> str:
    from ethosu.vela.architecture_features import Accelerator

    if name.lower() not in (chips := Accelerator.member_list()):
        raise EttapError(f"Unknown chip {name!r} for Ethos-U. Choose from {', '.join(chips)}.")
    return name.lower()


def source_of(lowered: Any) -> bytes:
    """The TOSA graph that Vela made this delegate's payload from.

    Lowering keeps no copy, and a compile spec that asks for one would go into the .pte. So the
    delegate is compiled once more, with that spec. The same payload proves that it is the graph.
    """
    if lowered not in _SOURCES:
        from executorch.backends.arm.ethosu import EthosUBackend

        program = _upstream.copy_without_weights(lowered.original_module)
        specs = [spec for spec in lowered.compile_specs if spec.key != _ARTIFACTS]
        with scratch() as folder, contextlib.redirect_stdout(io.StringIO()):
            specs.append(CompileSpec(_ARTIFACTS, str(folder).encode()))
            again = EthosUBackend.preprocess_multimethod({"": [program]}, {"": [specs]})[""][0]
            if again.processed_bytes != lowered.processed_bytes:
                raise NotSimulatedError("a delegate that Vela compiles otherwise a second time")
            _SOURCES[lowered] = (folder / "out.tosa").read_bytes()
    return _SOURCES[lowered]
