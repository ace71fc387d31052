"""Reading what a .pte is made of, from its bytes alone."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ettap._files import scratch
from ettap.backends import Contents, backend_for
from ettap.etrecord.inputs import slots_of_plan
from ettap.etrecord.pte import Payloads, Program, emitted, is_path, size_of, write_pte
from ettap.report.inventory import Inventory

_NARROWEST_FIRST = ("bfloat16", "float16", "float32")
_QUANTIZED = ("quantized_decomposed::", "torchao::", "cortex_m::", "cadence::")


def inventory_of(program: Program) -> Inventory:
    emitted(program)  # It says what is wrong with a file that is no program.
    with scratch() as folder:
        file = Path(program) if is_path(program) else folder / "model.pte"  # type: ignore[arg-type]
        if not is_path(program):
            with file.open("wb") as sink:
                write_pte(program, sink)
        plans = (payloads := Payloads(file)).program.execution_plan
        delegates = [(backend_for(d.id), d) for plan in plans for d in plan.delegates]
        inside = [b.read_contents(payloads.of(d)) for b, d in delegates if b.read_contents]
        weights = {hashlib.sha256(data).hexdigest() for data in payloads.constants()}
    whole = Contents.joined(inside)
    kernels = Counter(name for plan in plans for name in _kernels(plan))
    tensors = (v.val for plan in plans for v in plan.values if isinstance(v.val, schema.Tensor))
    types = {str(get_scalar_type(each.scalar_type)).removeprefix("torch.") for each in tensors}
    types |= {b.arithmetic(d.compile_specs).dtype or "" for b, d in delegates} | {whole.float_type}
    return Inventory(
        size_of(program),
        {plan.name: _signature(plan) for plan in plans},
        Counter(backend.title for backend, _ in delegates),
        kernels,
        whole.operators,
        whole.dtypes,
        whole.scales,
        frozenset(weights | whole.weights),
        is_quantized=bool(whole.scales)
        or any(name.startswith(_QUANTIZED) for name in kernels)
        or any(b.arithmetic(d.compile_specs).weight_bits for b, d in delegates),
        float_type=next((name for name in _NARROWEST_FIRST if name in types), "float32"),
    )


def _kernels(plan: schema.ExecutionPlan) -> Iterator[str]:
    for instruction in (each for chain in plan.chains for each in chain.instructions):
        if isinstance(call := instruction.instr_args, schema.KernelCall):
            yield plan.operators[call.op_index].name


def _signature(plan: schema.ExecutionPlan) -> str:
    sides = (slots_of_plan(plan, of_outputs=side) for side in (False, True))
    described = (", ".join(s.describe() if s.dtype else "scalar" for s in side) for side in sides)
    return " -> ".join(f"({side})" for side in described).replace("torch.", "")
