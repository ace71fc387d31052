"""A mix of precisions as lines to paste. They use only names that docs/api.md lists."""

from ettap.model.mending import selector_of
from ettap.model.schemes import Scheme, WeightScheme
from ettap.report.fix_file import Mix


def with_imports(lines: list[str]) -> str:
    text = "\n".join(lines)
    selectors = [name for name in ("modules", "nodes", "ops") if f"{name}(" in text]
    imports = ["import ettap"] * ("ettap." in text)
    imports += [f"from ettap.taps import {', '.join(selectors)}"] * bool(selectors)
    return "\n".join([*imports, *[""] * bool(imports), *lines])


def lines_for(scheme: Scheme, mix: Mix, of_the_backend: str) -> str:
    rest = [line for line in of_the_backend.splitlines() if line.startswith("partitioner")]
    if isinstance(scheme, WeightScheme):
        return with_imports([*_by_weights(scheme.stored(mix).mix), *rest])
    return with_imports([*_by_graph(scheme, mix), *rest])


def _by_graph(scheme: Scheme, mix: Mix) -> list[str]:
    lines, backend = [], scheme.backend
    given = ["per_channel=True"] * mix.recipe.per_channel
    given += [f"observer={mix.recipe.observer!r}"] * bool(mix.recipe.observer)
    if mix.finer:
        lines += [f"finer = ettap.stock_quantizer({backend.finer!r}, backend={backend.name!r})"]
        given += ["finer=finer", f"layers={selector_of(*mix.finer)}"]
    given += [f"ranges={mix.ranges!r}"] * bool(mix.ranges)
    if given:
        lines += [f"quantizer = ettap.MixedQuantizer(quantizer, {', '.join(given)})"]
    if mix.in_float:
        lines += [f"quantizer = ettap.ExcludingQuantizer(quantizer, {selector_of(*mix.in_float)})"]
    return lines


def _by_weights(mix: Mix) -> list[str]:
    lines = ["import torch", "import torchao.quantization as ao", ""] * bool(
        mix.finer or mix.recipe.group_size
    )
    if size := mix.recipe.group_size:
        lines += [
            "# The weight_granularity of the config that you give torchao's quantize_:",
            f"weight_granularity = ao.PerGroup({size})",
        ]
    if mix.in_float or mix.finer:
        lines += [
            "# In the filter_fn of torchao's quantize_, return False for the names in these lists.",
            f"keep_in_float = {[place.module for place in mix.in_float]!r}",
        ]
    if mix.finer:
        lines += [
            f"in_8_bits = {[place.module for place in mix.finer]!r}",
            "config = ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0))",
            "ao.quantize_(model, config, lambda layer, name: name in in_8_bits)",
        ]
    return lines
