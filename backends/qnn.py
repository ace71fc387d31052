"""Qualcomm's QNN, on the HTP. On an x86-64 Linux host it runs on the SDK's emulator."""

import contextlib
import functools
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from ettap import _upstream
from ettap._files import scratch
from ettap.backends.base import Arithmetic, Backend, Payload, Step
from ettap.backends.generic import ACTIVATIONS, GENERIC_FUSION
from ettap.errors import EttapError, first_line
from ettap.passes.graph.fusion import Fusion, FusionRules
from ettap.passes.restore_quantization import Grid

_LIBRARY_FOLDER = "lib/x86_64-linux-clang"
_MOVES = {"Transpose", "Quantize", "Dequantize", "Cast", "Convert"}
_FUSIONS = (
    *GENERIC_FUSION.pairs,
    # Its passes put a view behind a linear layer, and the HTP fuses an activation across it.
    Fusion({"linear"}, {"view_copy"}),
    Fusion({"view_copy"}, ACTIVATIONS),
)
_ARITHMETIC = Arithmetic(
    dtype="float16",  # The HTP has no fp32.
    wide_products=True,
    narrow_sums=("cumsum",),
    approximation=0.01,  # The gelu that it fuses into a linear layer, at its worst.
    # Its 8-bit convolutions and sums are within a tenth of a step, and its layer norm within one.
    int8_slack=0.25,
    int8_operators=("add", "mul", "relu", "hardtanh"),
    fuses_qdq_before=("add", "relu", "hardtanh"),
)
_SCRIPT_SET_UP = f"""
if not os.environ.get("QNN_SDK_ROOT"):
    sys.exit("Set QNN_SDK_ROOT to Qualcomm's SDK.")
for name in ("libQnnHtp.so", "libQnnSystem.so"):
    torch.ops.load_library(os.path.join(os.environ["QNN_SDK_ROOT"], "{_LIBRARY_FOLDER}", name))
"""
_SCRIPT = """
def lower(program, quantized):
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    options = utils.generate_htp_compiler_spec(use_fp16=not quantized)
    specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
    inputs = program.example_inputs[0]
    return utils.to_edge_transform_and_lower_to_qnn(program.module(), inputs, specs).to_executorch()
"""


@functools.cache
def _set_up() -> Any:
    """ExecuTorch downloads an SDK unless QNN_SDK_ROOT is set, so that is done before any import."""
    held = contextlib.ExitStack()
    if not os.environ.get("QNN_SDK_ROOT"):
        wheel = find_spec("onnxruntime_qnn")
        if wheel is None or not wheel.submodule_search_locations:
            raise EttapError(
                "QNN needs Qualcomm's SDK, which ettap never downloads. Set QNN_SDK_ROOT to yours, "
                "or install ettap's `qnn` extra, which accepts Qualcomm's AI Stack License."
            )
        # A link and no copies: the libraries find their libc++ beside their own folder.
        root = held.enter_context(scratch())
        link = root / _LIBRARY_FOLDER
        link.parent.mkdir()
        link.symlink_to(wheel.submodule_search_locations[0])
        os.environ["QNN_SDK_ROOT"] = str(root)
    folder = Path(os.environ["QNN_SDK_ROOT"], _LIBRARY_FOLDER)
    try:
        # It is too late for LD_LIBRARY_PATH, but a library that is loaded is found by its name.
        for name in ("libQnnHtp.so", "libQnnSystem.so"):
            torch.ops.load_library(folder / name)
    except OSError as error:
        raise EttapError(
            f"The QNN libraries in {folder} do not load ({first_line(error)}). Check QNN_SDK_ROOT. "
            "They need x86-64 Linux, with libatomic and libc++."
        ) from error
    return held  # The cache keeps the folder until the process ends.


def _partitioner(quantized: bool) -> Partitioner:
    _set_up()
    from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    options = utils.generate_htp_compiler_spec(use_fp16=not quantized)
    return QnnPartitioner(utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options))


def _lower(
    programs: dict[str, ExportedProgram], partitioners: list[Partitioner], passes: Any, config: Any
) -> EdgeProgramManager:
    """The steps of `to_edge_transform_and_lower_to_qnn`, which takes no partitioner."""
    _set_up()
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
    from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
    from executorch.backends.qualcomm.utils.utils import qnn_edge_config

    first = partitioners[0]
    while hasattr(first, "inner"):
        first = first.inner
    specs = first.delegation_spec.compile_specs
    manager_class = get_qnn_pass_manager_cls(_options(specs).backend_options.backend_type)
    prepared, all_passes = {}, {}
    for name, program in programs.items():
        manager, own_copy = manager_class(), _upstream.copy_without_weights(program)
        prepared[name] = manager.transform_for_export_pipeline(own_copy)
        all_passes[name] = [
            *((passes.get(name) if isinstance(passes, dict) else passes) or ()),
            *manager.get_to_edge_transform_passes(prepared[name], compiler_specs=specs),
        ]
    with QnnManagerContext(dict.fromkeys(programs, specs)):
        return to_edge_transform_and_lower(
            prepared,
            transform_passes=all_passes,
            partitioner=partitioners,
            compile_config=config or qnn_edge_config(),
        )


def _quantizer(bits: str = "8a8w") -> Any:
    _set_up()
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(
        QuantDtype[f"use_{bits}"], is_conv_per_channel=True, is_linear_per_channel=True
    )
    return quantizer


def _options(compile_specs: Sequence[Any]) -> Any:
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option

    return flatbuffer_to_option(compile_specs[0].value)


def _grid(attributes: dict[str, Any] | None) -> Grid | None:
    if not attributes or not all(name in attributes for name in Grid._fields):
        return None
    return Grid(*(attributes[name] for name in Grid._fields))


def _read_payload(lowered: Any) -> Payload:
    """The context binary is opaque, so these are the operators that its compiler was given."""
    _set_up()
    from executorch.backends.qualcomm.qnn_preprocess import QnnBackend

    options = _options(lowered.compile_specs)
    program = _upstream.copy_without_weights(lowered.original_module)
    wrappers = QnnBackend._build_op_wrappers(
        program, False, [], options.use_mha2sha, options.backend_options.backend_type
    )
    steps = []
    for config in (wrapper.GetOpWrapper().GetOpConfig() for wrapper in wrappers):
        inputs, outputs = (
            [tensor.v2.name for tensor in config[side]]
            for side in ("inputTensors", "outputTensors")
        )
        steps.append(Step(config["typeName"], inputs, outputs, config["typeName"] in _MOVES))
    written = [str(name) for step in steps for name in step.outputs]
    return Payload(steps, [name for name in written if name.startswith("output_")])


QNN = Backend(
    name="qnn",
    title="QNN",
    backend_id="QnnBackend",
    # Outputs are bound in the order in which they are written, and the pass that joins transposes
    # moves them: one that is an output shifts its neighbours into each other's tensors.
    fusion=FusionRules(_FUSIONS, passed_over={"permute_copy"}),
    set_up=_set_up,
    partitioner=_partitioner,
    lower=_lower,
    script=_SCRIPT,
    script_set_up=_SCRIPT_SET_UP,
    quantizers={"int8": _quantizer, "8a8w": _quantizer, "16a8w": lambda: _quantizer("16a8w")},
    finer="16a8w",
    arithmetic=lambda compile_specs: _ARITHMETIC,
    folded_grid=lambda node: _grid(node.meta.get("quant_attrs")),
    reader_grid=lambda node, reader: _grid(node.meta.get("requantize", {}).get(reader.name)),
    read_payload=_read_payload,
)
