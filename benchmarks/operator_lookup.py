"""torch looks all C++ operators up again for each namespace: a third of a small lowering."""

import functools

import torch
from torch._export import utils as export_utils


def look_operators_up_once() -> None:
    """From now on in this process. Only a new library brings any, so then it is done again."""
    if look_up := getattr(export_utils, "_materialize_cpp_cia_ops", None):
        once = functools.cache(lambda libraries: look_up())
        export_utils._materialize_cpp_cia_ops = lambda: once(len(torch.ops.loaded_libraries))
