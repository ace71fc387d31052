"""Where the stock Inspector cannot be right about a program."""

from collections.abc import Iterable, Iterator

from torch.export import ExportedProgram

from ettap.backends import backend_for
from ettap.devtools.record.manifest import Manifest

_HALF_DTYPES = ("torch.float16", "torch.bfloat16")


def etdump_limits(backend_ids: Iterable[str]) -> Iterator[str]:
    for backend in map(backend_for, dict.fromkeys(backend_ids)):
        if not backend.has_etdump:
            yield (
                f"{backend.title} runs another model when it logs tensors, so an ETDump says "
                "nothing of this one. Use ettap.run(..., taps_as_outputs=True), or --outputs."
            )


def inspector_limits(manifest: Manifest, reference: ExportedProgram, calls: int) -> Iterator[str]:
    outputs = [output for instruction in manifest.instructions for output in instruction.outputs]
    yield from etdump_limits(item.name for item in manifest.instructions if item.kind == "delegate")
    if any(output.dtype in _HALF_DTYPES for output in outputs):
        yield (
            "An ETDump cannot hold fp16 or bf16 tensors, so the Inspector cannot read a run of "
            "this program. Use ettap.run(..., taps_as_outputs=True)."
        )
    if any(
        output.node and list(output.dim_order) != sorted(output.dim_order) for output in outputs
    ):
        yield (
            "The stock Inspector ignores strides, so its rows for channels-last tensors are false. "
            "Pass ettap.comparator(...) to calculate_numeric_gap, which mends them."
        )
    if calls > 1:
        yield (
            f"The stock Inspector compares one call, and this record has {calls}: it asserts on "
            "an ETDump of several calls that differ. Give it a run of the first call alone."
        )
    if reference.graph_signature.buffers_to_mutate:
        yield (
            "This model has mutable buffers. Rows are right only if the runtime starts from the "
            "same contents (see InitializedMutableBufferPass), and only for the first "
            "calculate_numeric_gap of an Inspector, which changes the reference's buffers."
        )
