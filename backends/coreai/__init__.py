"""Apple's Core AI. ExecuTorch has no runtime for it, so Apple's own runs each delegate's asset."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from executorch.exir.backend.partitioner import Partitioner

from ettap.backends.base import Arithmetic, Backend
from ettap.backends.coreai.assets import LoadedAsset, read_payload
from ettap.backends.generic import ARITHMETIC, BATCH_NORMS, GENERIC_FUSION
from ettap.errors import EttapError
from ettap.passes.graph.fusion import Fusion
from ettap.passes.graph.stretches import PRODUCTS

# Its converter folds constants into the layer before. The compiler on a device may fuse more.
_FUSION = replace(
    GENERIC_FUSION,
    pairs=(
        *GENERIC_FUSION.pairs,
        Fusion(PRODUCTS | BATCH_NORMS | ARITHMETIC, ARITHMETIC, with_constant=True),
    ),
)
_SCRIPT = """
def lower(program, quantized):
    from executorch.backends.apple import coreai
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(
        program,
        partitioner=[coreai.CoreAIPartitioner()],
        transform_passes=coreai.get_default_passes(),
        compile_config=coreai.get_default_compile_config(),
    ).to_executorch()
"""


def _set_up() -> None:
    if find_spec("executorch.backends.apple.coreai") is None:
        raise EttapError("Core AI needs executorch 1.6 or later.")
    if find_spec("coreai_torch") is None:
        raise EttapError("Core AI needs coreai-torch. Install ettap's `coreai` extra.")


def _upstream() -> Any:
    _set_up()
    from executorch.backends.apple import coreai

    return coreai


def _partitioner(quantized: bool) -> Partitioner:
    return _upstream().CoreAIPartitioner()


CORE_AI = Backend(
    name="coreai",
    title="Core AI",
    backend_id="CoreAIBackend",
    fusion=_FUSION,
    set_up=_set_up,
    partitioner=_partitioner,
    passes=lambda: _upstream().get_default_passes(),
    compile_config=lambda: _upstream().get_default_compile_config(),
    script=_SCRIPT,
    # On the CPU, fp16 matrix products sum in fp16, and all else in fp32. Subnormals are kept.
    arithmetic=lambda compile_specs: Arithmetic(narrow_sums=()),
    read_payload=read_payload,
    simulator=LoadedAsset,
    simulator_rounds_once=False,
    simulation_note="Each delegate ran on the CPU runtime of Apple's coreai-core, and not on an "
    "Apple device.",
    lost_state_hint="A Core AI asset holds no initial values for its states. "
    "Pass take_over_mutable_buffer=False to its partitioner.",
    runtime_hint="Pass a runner that reaches a Mac or an iPhone.",
)
