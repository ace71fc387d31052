"""The lowering script that a user has, and what the tests ask of its result."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.devtools import Inspector
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ettap
from ettap.backends import backend_for


def lower(model, inputs, partitioners=None, dynamic_shapes=None, **options):
    exported = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    partitioners = [XnnpackPartitioner()] if partitioners is None else partitioners
    return to_edge_transform_and_lower(
        exported, partitioner=partitioners, **options
    ).to_executorch()


def tapping(taps=None, **options):
    return ettap.TappingPartitioner(XnnpackPartitioner(**options), taps)


def lower_tapped(model, inputs, taps=None, **options):
    return lower(model, inputs, [tapping(taps)], **options)


def quantized(model, inputs, **config):
    import executorch.kernels.quantized  # noqa: F401

    config = get_symmetric_quantization_config(is_per_channel=True, **config)
    prepared = prepare_pt2e(
        torch.export.export(model, inputs).module(), XNNPACKQuantizer().set_global(config)
    )
    prepared(*inputs)
    return convert_pt2e(prepared)


def delegates(program):
    return [
        module for _, module, _ in get_lowered_submodules(program.exported_program().graph_module)
    ]


def compute_operators(program):
    return [
        backend_for(module.backend_id).read_payload(module).operators()
        for module in delegates(program)
    ]


def inspector(program, inputs, folder, method="forward"):
    record, dump, buffer = (str(folder / name) for name in ("m.etrecord", "m.etdp", "m.bin"))
    ettap.save_etrecord(program, record, inputs, method=method)
    ettap.run(program, inputs, etdump=dump, debug_buffer=buffer, method=method)
    return Inspector(etdump_path=dump, etrecord=record, debug_buffer_path=buffer)


def rows(program, inputs, folder, method="forward"):
    """The Inspector's table with names, and the gap as a number."""
    table = inspector(program, inputs, folder, method).calculate_numeric_gap(ettap.comparator())
    return table.assign(gap=[gap for (gap,) in table["gap"]])


def same_bits(left, right):
    return all(
        a.dtype == b.dtype
        and a.shape == b.shape
        and torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))
        for a, b in zip(left, right, strict=True)
    )
