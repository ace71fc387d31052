"""Upstream repeats two pieces of work for every model, which dwarfs the work on a small one.

Here each is done once in the process that runs the tests. Commands and workers run without this.
"""

import copy

from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils

from benchmarks.operator_lookup import look_operators_up_once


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
    look_operators_up_once()
