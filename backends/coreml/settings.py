"""Core ML's compile specs: what they mean for a verdict, and how a search changes them."""

import json
from collections.abc import Sequence
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ettap.backends.base import Arithmetic, Compression, Converter

_COMPRESSION = "op_linear_quantizer_config"
_PER_BLOCK = {"granularity": "per_block", "block_size": 32, "weight_threshold": 512}
"""What export_llm calls b4w."""
_NARROWING = "common::add_fp16_cast"
# Allowed to the Neural Engine, which takes sigmoid and the like from tables. It was not measured.
_TABLE_ERROR = 2**-8


def arithmetic(compile_specs: Sequence[Any]) -> Arithmetic:
    """The Neural Engine has only fp16, so a program in fp32 never runs there."""
    options = {spec.key: spec.value for spec in reversed(compile_specs)}
    is_half = options.get("model_compute_precision") != b"float32"
    has_engine = is_half and options.get("compute_units", b"all") in (b"all", b"cpu_and_ne")
    return Arithmetic(
        "float16" if is_half else None,
        approximation=_TABLE_ERROR * has_engine,
        state_dtype="float16",
        weight_bits=_bits(json.loads(options[_COMPRESSION])) if _COMPRESSION in options else None,
    )


def _bits(compression: dict[str, Any]) -> int:
    return 4 if str(compression.get("dtype")).endswith("4") else 8


def _upstream() -> Any:
    from executorch.backends.apple.coreml.compiler import CoreMLBackend

    return CoreMLBackend


def _with(specs: Sequence[CompileSpec], new: CompileSpec) -> list[CompileSpec]:
    return [*(spec for spec in specs if spec.key != new.key), new]


def _uncompressed(specs: Sequence[CompileSpec]) -> list[CompileSpec]:
    return [spec for spec in specs if spec.key != _COMPRESSION]


def _compressions(specs: Sequence[CompileSpec]) -> dict[Compression, list[CompileSpec]]:
    given = next((json.loads(spec.value) for spec in specs if spec.key == _COMPRESSION), None)
    if given is None:
        return {}
    changes: dict[Compression, dict[str, Any]] = {}
    if _bits(given) == 4:
        if given.get("granularity") != "per_block" or given.get("block_size", 32) != 32:
            changes["per_block"] = _PER_BLOCK
        changes["int8"] = {"dtype": "int8", "granularity": "per_channel"}
    return {
        name: _with(specs, CompileSpec(_COMPRESSION, json.dumps(given | change).encode()))
        for name, change in changes.items()
    } | {"none": _uncompressed(specs)}


def _in_fp32(specs: Sequence[CompileSpec]) -> list[CompileSpec]:
    from coremltools import precision

    plain = _uncompressed(specs)
    return _with(plain, _upstream().generate_compute_precision_compile_spec(precision.FLOAT32))


def _cpu_only(specs: Sequence[CompileSpec]) -> list[CompileSpec]:
    from coremltools import ComputeUnit

    return _with(specs, _upstream().generate_compute_unit_compile_spec(ComputeUnit.CPU_ONLY))


CONVERTER = Converter(
    passes=lambda specs: list(_upstream().pass_pipeline_from_compile_specs(specs).passes),
    with_passes=lambda specs, names: _with(
        specs, _upstream().generate_pass_pipeline_compile_spec(list(names))
    ),
    narrowing_pass=_NARROWING,
    compressions=_compressions,
    in_fp32=_in_fp32,
    cpu_only=_cpu_only,
)
