"""A script that runs Core AI assets for `assets.py`, one pickled request after another."""

import asyncio
import contextlib
import os
import pickle
import sys
import tempfile
from typing import Any

import numpy

_MOST_LOADED = 64


async def _serve() -> None:
    from coreai.authoring import AIModelAsset
    from coreai.runtime import NDArray

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The runtime logs to standard output.
    held, functions = contextlib.AsyncExitStack(), dict[str, Any]()
    while True:
        try:
            path, name, inputs, kept = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        stage: str | None = "load"
        try:
            if path not in functions:
                if len(functions) == _MOST_LOADED:
                    functions.clear()
                    await held.aclose()
                tempfile.tempdir = os.path.dirname(path)  # Its compiled form goes with the asset.
                model = await held.enter_async_context(AIModelAsset.load(path).executable())
                functions[path] = model.load_function(name)
            stage, function = "execute", functions[path]
            for state in function.desc.state_names if not kept else ():
                unset = NDArray.from_descriptor(function.desc.state_descriptor(state))
                kept[state] = numpy.zeros_like(unset.numpy())
            given, states = ({k: NDArray(x) for k, x in each.items()} for each in (inputs, kept))
            outputs = await function(given, states)
            answer: Any = [{k: x.numpy() for k, x in each.items()} for each in (outputs, states)]
            stage = None
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        pickle.dump((stage, answer), answers)
        answers.flush()


if __name__ == "__main__":
    asyncio.run(_serve())
