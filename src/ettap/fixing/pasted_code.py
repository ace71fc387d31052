"""A mix of precisions as lines to paste."""

from ettap.model.mending import selector_of
from ettap.model.schemes import Scheme, WeightScheme
from ettap.report.fix_file import Mix

_IMPORTS = ["import ettap", "from ettap.taps import modules, nodes, ops", ""]


def lines_for(scheme: Scheme, mix: Mix, of_the_backend: str) -> str:
    rest = [line for line in of_the_backend.splitlines() if line.startswith("partitioner")]
    if isinstance(scheme, WeightScheme):
        return "\n".join([*_IMPORTS * bool(rest), *_by_weights(scheme.stored(mix).mix), *rest])
    return "\n".join([*_IMPORTS, *_by_graph(scheme, mix), *rest])


def _by_graph(scheme: Scheme, mix: Mix) -> list[str]:
    lines, given = [], [f"ranges={mix.ranges!r}"] * bool(mix.ranges)
    if mix.finer:
        backend = f"backend_named({scheme.backend.name!r})"
        lines += ["from ettap.backends import backend_named"]
        lines += [f"finer = {backend}.quantizers[{scheme.backend.finer!r}]()"]
        given[:0] = ["finer=finer", f"layers={selector_of(*mix.finer)}"]
    if given:
        lines += [f"quantizer = ettap.MixedQuantizer(quantizer, {', '.join(given)})"]
    if mix.in_float:
        lines += [f"quantizer = ettap.ExcludingQuantizer(quantizer, {selector_of(*mix.in_float)})"]
    return lines


def _by_weights(mix: Mix) -> list[str]:
    lines = [
        "# In the filter_fn of torchao's quantize_, return False for the names in these lists.",
        f"keep_in_float = {[place.module for place in mix.in_float]!r}",
    ]
    if mix.finer:
        lines += [
            f"in_8_bits = {[place.module for place in mix.finer]!r}",
            "import torch",
            "import torchao.quantization as ao",
            "config = ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0))",
            "ao.quantize_(model, config, lambda layer, name: name in in_8_bits)",
        ]
    return lines
