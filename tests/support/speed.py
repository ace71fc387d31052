"""Upstream repeats two pieces of work for every model, which dwarfs the work on a small one.

Here each is done once in the process that runs the tests. Commands and workers run without this.
"""

import copy
import functools

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils
from torch._export import utils as export_utils


class ExportedPatterns:
    """XNNPACK's quantizer exports twelve patterns of a convolution and a batch norm, each time."""

    def __init__(self, export):
        self.export, self.known = export, {}

    def __call__(self, pattern, *arguments):
        key = pattern.fn.__code__, tuple(cell.cell_contents for cell in pattern.fn.__closure__)
        if key not in self.known:
            self.known[key] = self.export(pattern, *arguments)
        return copy.deepcopy(self.known[key])


def spare_repeated_work():
    utils = xnnpack_quantizer_utils
    utils._get_aten_graph_module_for_pattern = ExportedPatterns(
        utils._get_aten_graph_module_for_pattern
    )
    # torch looks all C++ operators up again for each namespace. Only a new library brings any.
    look_up = export_utils._materialize_cpp_cia_ops
    once = functools.cache(lambda libraries: look_up())
    export_utils._materialize_cpp_cia_ops = lambda: once(len(torch.ops.loaded_libraries))
