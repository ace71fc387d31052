"""Qualcomm's QNN, by default on the HTP, which the SDK emulates on an x86-64 Linux host."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from executorch.exir import EdgeProgramManager, to_edge, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from ettap import _upstream
from ettap._files import scratch
from ettap.backends.base import Arithmetic, Backend, Payload, Step, Variant
from ettap.backends.qnn.exporter_steps import (
    SHARD_BORDER,
    integer_interface,
    two_shards,
    with_integer_interface,
)
from ettap.backends.qnn.fusion import PAIRS, is_inner
from ettap.backends.qnn.heads import inside_the_split
from ettap.errors import EttapError, first_line
from ettap.passes.graph.fusion import FusionRules
from ettap.passes.graph.nodes import all_operators, arguments_of, is_dequantize, op_name
from ettap.passes.graph.qparams import Grid

_LIBRARY_FOLDER = "lib/x86_64-linux-clang"
_DEFAULT_CHIP = "SM8650"
_FIRST_WITH_16_BIT_MATMUL = 73
_SPEC_KEY = "qnn_compile_spec"
_RECIPES = {"int8": "8a8w", "8a8w": "8a8w", "16a8w": "16a8w", "16a4w": "16a4w"}
_MOVES = {"Transpose", "Quantize", "Dequantize", "Cast", "Convert"}
_MOVES_FOR_A_TAP = {"Concat": "_sha_concat", "Reshape": "_tap"}
"""By what their results are called: the join of a value's heads, and the copy of a state."""
_HTP = Arithmetic(
    dtype="float16",  # The HTP has no fp32.
    wide_products=True,
    narrow_sums=("cumsum",),
    approximation=0.01,  # The gelu that it fuses into a linear layer, at its worst.
    # Its 8-bit convolutions and sums are within a tenth of a step, and its layer norm within one.
    int8_slack=0.25,
    int8_operators=("add", "mul", "relu", "hardtanh"),
    fuses_qdq_before=("add", "relu", "hardtanh"),
    skips_rescaled_moves=True,
    group_scale_dtype="uint4",
    int16_sum_unit=256,  # The sum loses its low byte, which shows with 4-bit weights.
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
    specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.{chip}, options)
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
    return folder, held  # The cache keeps the folder until the process ends.


def _chipset(chip: str) -> Any:
    _set_up()
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

    known = {each.name: each for each in QcomChipset if each is not QcomChipset.UNKNOWN_SM}
    if (name := chip.strip().upper()) not in known:
        raise EttapError(f"Unknown chip {chip!r} for QNN. Choose from {', '.join(sorted(known))}.")
    return known[name]


def _htp_partitioner(
    chip: str, *, use_fp16: bool, is_sharded: bool = False, **settings: Any
) -> Partitioner:
    chipset = _chipset(chip)
    from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
    from executorch.backends.qualcomm.utils import utils

    options = utils.generate_htp_compiler_spec(use_fp16=use_fp16, use_multi_contexts=is_sharded)
    specs = utils.generate_qnn_executorch_compiler_spec(chipset, options, **settings)
    return QnnPartitioner(specs, skip_node_op_set={SHARD_BORDER} if is_sharded else None)


@functools.cache
def _has_fp16(chip: str) -> bool:
    """That does not follow from the HTP's version. Only the SDK knows, and refuses each node."""
    partitioner = _htp_partitioner(chip, use_fp16=True)
    from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext

    edge = to_edge(torch.export.export(torch.nn.ReLU(), (torch.ones(1, 8),)))
    with QnnManagerContext({"forward": partitioner.delegation_spec.compile_specs}):
        return bool(partitioner(edge.exported_program()).partition_tags)


def _partitioner(chip: str, quantized: bool, **settings: Any) -> Partitioner:
    if not quantized and chip != _DEFAULT_CHIP and not _has_fp16(chip):
        raise EttapError(
            f"The {chip}'s HTP has no fp16, so QNN would take no layer of a float model. Pass "
            'quantize="8a8w" (--quantize 8a8w), or choose another chip.'
        )
    return _htp_partitioner(chip, use_fp16=not quantized, **settings)


def _check_16_bit_products(programs: dict[str, ExportedProgram], specs: Sequence[Any]) -> None:
    """An older HTP refuses them, and no portable kernel takes over. That is no layer's fault."""
    if (version := htp_version(specs)) is None or version >= _FIRST_WITH_16_BIT_MATMUL:
        return
    for node in (n for program in programs.values() for n in all_operators(program.graph_module)):
        if op_name(node) == "matmul" and all(
            is_dequantize(operand) and arguments_of(operand).get("quant_max", 0) >= 2**8
            for operand in node.all_input_nodes
        ):
            raise EttapError(
                f"The {_options(specs).soc_info.soc_model.name}'s HTP (v{version}) cannot multiply "
                f"two 16-bit tensors, which needs v{_FIRST_WITH_16_BIT_MATMUL}. Quantize matmul "
                'to 8 bits, as quantize="8a8w" does, or choose a newer chip.'
            )


def _lower(
    programs: dict[str, ExportedProgram],
    partitioners: list[Partitioner],
    passes: Any,
    config: Any,
    last_passes: Callable[[], list[Any]] = list,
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
    _check_16_bit_products(programs, specs)
    manager_class = get_qnn_pass_manager_cls(_options(specs).backend_options.backend_type)
    prepared, all_passes = {}, {}
    for name, program in programs.items():
        manager, own_copy = manager_class(), _upstream.copy_without_weights(program)
        prepared[name] = manager.transform_for_export_pipeline(own_copy)
        all_passes[name] = [
            *((passes.get(name) if isinstance(passes, dict) else passes) or ()),
            *manager.get_to_edge_transform_passes(prepared[name], compiler_specs=specs),
            *last_passes(),
        ]
    with QnnManagerContext(dict.fromkeys(programs, specs)):
        return to_edge_transform_and_lower(
            prepared,
            transform_passes=all_passes,
            partitioner=partitioners,
            compile_config=config or qnn_edge_config(),
        )


def _quantizer(chip: str, bits: str) -> Any:
    chipset = _chipset(chip)
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer(soc_model=chipset)
    quantizer.set_default_quant_config(
        QuantDtype[f"use_{bits}"], is_conv_per_channel=True, is_linear_per_channel=True
    )
    return quantizer


def _variants(chip: str) -> dict[str, Variant]:
    plain = functools.partial(_partitioner, chip)
    by_heads = functools.partial(plain, use_mha2sha=True)

    def with_integers(partitioner: Any, passes: Any, model: Any) -> Variant:
        lower = functools.partial(_lower, last_passes=passes)
        return Variant(partitioner, lower, with_integer_interface, model, takes_float=False)

    return {
        "use_mha2sha": Variant(by_heads),
        "state": Variant(plain, model="state"),
        "quantized inputs and outputs": with_integers(by_heads, integer_interface, "attention"),
        "shards": with_integers(functools.partial(plain, is_sharded=True), two_shards, "blocks"),
        "two methods in one context": with_integers(by_heads, integer_interface, "methods"),
    }


def _defaults(chip: str) -> dict[str, Any]:
    """The fields of a `Backend` that depend on the chip. They hold its name, and so pickle."""
    return {
        "partitioner": functools.partial(_partitioner, chip),
        "variants": _variants(chip),
        "quantizers": {
            name: functools.partial(_quantizer, chip, bits) for name, bits in _RECIPES.items()
        },
        "script": _SCRIPT.format(chip=chip),
    }


def _for_chip(chip: str) -> Backend:
    return replace(QNN, **_defaults(_chipset(chip).name))


def _options(compile_specs: Sequence[Any]) -> Any:
    """None if they are not QNN's."""
    values = (bytes(spec.value) for spec in compile_specs if spec.key == _SPEC_KEY)
    return next(map(_parsed, values), None)


@functools.lru_cache(maxsize=16)
def _parsed(options: bytes) -> Any:
    """This needs no SDK, and the variable keeps the import from downloading one."""
    with mock.patch.dict(os.environ, QNN_SDK_ROOT=os.environ.get("QNN_SDK_ROOT", "")):
        from executorch.backends.qualcomm.serialization import qc_schema_serialize

    return qc_schema_serialize.flatbuffer_to_option(options)


def htp_version(compile_specs: Sequence[Any]) -> int | None:
    """Such as 75; None if the target is not the HTP. Of several chips, it is the first's."""
    options = _options(compile_specs)
    if options is None or options.backend_options.backend_type.name != "kHtpBackend":
        return None
    return int(options.soc_info.htp_info.htp_arch)


def _arithmetic(compile_specs: Sequence[Any]) -> Arithmetic:
    """What was measured on the HTP excuses neither the GPU nor the LPAI. Old records name none."""
    is_htp = not compile_specs or htp_version(compile_specs) is not None
    return _HTP if is_htp else Arithmetic(is_known=False)


def _barred(graph: Graph, compile_specs: Sequence[Any]) -> set[Node]:
    options = _options(compile_specs)
    return inside_the_split(graph) if options and options.use_mha2sha else set()


def _share_the_spill_buffer(program: ExportedProgram) -> None:
    """As the exporters do for shards, which are contexts of their own."""
    specs = [each.compile_specs for _, each, _ in get_lowered_submodules(program.graph_module)]
    if not all(map(htp_version, specs)):
        return
    if any(_options(each).backend_options.htp_options.use_multi_contexts for each in specs):
        from executorch.backends.qualcomm.utils.utils import update_spill_fill_size

        update_spill_fill_size(program)


def _libraries(compile_specs: Sequence[Any], android: bool) -> list[Path]:
    """Those that ExecuTorch's own scripts push."""
    if not android:
        return [_set_up()[0] / "libQnnHtp.so"]  # The variable may have changed since.
    kind = _options(compile_specs).backend_options.backend_type.name[1:].removesuffix("Backend")
    names = ["aarch64-android/libQnnSystem.so", f"aarch64-android/libQnn{kind}.so"]
    if version := htp_version(compile_specs):
        names += [f"aarch64-android/libQnnHtp{end}.so" for end in ("Prepare", f"V{version}Stub")]
        names += [f"hexagon-v{version}/unsigned/libQnnHtpV{version}Skel.so"]
    files = [Path(os.environ.get("QNN_SDK_ROOT", ""), "lib", name) for name in names]
    for missing in (name for name, file in zip(names, files, strict=True) if not file.is_file()):
        raise EttapError(
            f"A phone needs lib/{missing} of Qualcomm's SDK. Set QNN_SDK_ROOT to a whole SDK: "
            "the one in the `qnn` extra is only for this machine."
        )
    return files


def _grid(attributes: dict[str, Any] | None) -> Grid | None:
    if not attributes or not all(name in attributes for name in Grid._fields):
        return None
    return Grid(*(attributes[name] for name in Grid._fields))


def _integer_dtype(node: Node) -> torch.dtype | None:
    """export_llm's marks do not follow its recipe. The compiler goes by the value's own range.

    A cache that has none is given that of its update.
    """
    updates = (user for user in node.users if op_name(user) == "index_put" and user.args[0] is node)
    grids = (_grid(each.meta.get("quant_attrs")) for each in (node, *updates))
    mark, grid = node.meta.get("q_tensor_io"), next(filter(None, grids), None)
    if mark is None or mark.is_floating_point or grid is None:
        return None
    if grid.quant_max - grid.quant_min < 2**8:
        return torch.int8 if grid.quant_min < 0 else torch.uint8
    return torch.int16 if grid.quant_min < 0 else torch.uint16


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
        mark = _MOVES_FOR_A_TAP.get(config["typeName"])
        moves = config["typeName"] in _MOVES or bool(mark and mark in outputs[0])
        steps.append(Step(config["typeName"], inputs, outputs, moves))
    written = [str(name) for step in steps for name in step.outputs]
    outputs = [name for name in written if name.startswith("output_")]
    return Payload(steps, [name for name in outputs if not name.startswith("output_mutbuf_")])


QNN = Backend(
    name="qnn",
    title="QNN",
    backend_id="QnnBackend",
    has_steady_payload=False,
    # Outputs are bound in the order in which they are written, and the pass that joins transposes
    # moves them: one that is an output shifts its neighbours into each other's tensors.
    fusion=FusionRules(
        PAIRS,
        passed_over={"permute_copy"},
        is_inner=is_inner,
        barred=_barred,
        copy="view_copy",
        # BuildQuantIo, which retypes such values, counts a delegate's outputs by their readers.
        needs_readers=lambda graph: any(map(_integer_dtype, graph.nodes)),
    ),
    set_up=_set_up,
    lower=_lower,
    before_emitting=_share_the_spill_buffer,
    compiles_methods_together=True,
    script_set_up=_SCRIPT_SET_UP,
    finer="16a8w",
    per_channel_switch="is_conv_per_channel=True and is_linear_per_channel=True",
    arithmetic=_arithmetic,
    folded_grid=lambda node: _grid(node.meta.get("quant_attrs")),
    reader_grid=lambda node, reader: _grid(node.meta.get("requantize", {}).get(reader.name)),
    integer_dtype=_integer_dtype,
    read_payload=_read_payload,
    libraries=_libraries,
    follows_the_phone=True,
    for_chip=_for_chip,
    **_defaults(_DEFAULT_CHIP),
)
