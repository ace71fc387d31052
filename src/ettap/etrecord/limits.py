"""Where the stock Inspector cannot be right about a program."""

from collections.abc import Iterable, Iterator

from torch.export import ExportedProgram

from ettap.backends import backend_for
from ettap.etrecord.manifest import Manifest

LOGGED_DTYPES = {
    f"torch.{name}"
    for name in ("uint8", "int8", "uint16", "int16", "int32", "int64", "float32", "float64", "bool")
}
"""Those that an ETDump can hold."""


def in_words(dtypes: Iterable[str]) -> str:
    names = (name.removeprefix("torch.") for name in sorted(dtypes))
    return " or ".join({"float16": "fp16", "bfloat16": "bf16"}.get(name, name) for name in names)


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
    if unfit := {output.dtype for output in outputs if output.dtype} - LOGGED_DTYPES:
        yield (
            f"An ETDump cannot hold {in_words(unfit)} tensors, so the Inspector cannot read a run "
            "of this program. Use ettap.run(..., taps_as_outputs=True)."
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
