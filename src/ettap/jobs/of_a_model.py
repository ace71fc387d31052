"""The methods and the stock lowering of a module or an exported program, from its options."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ettap.backends import Backend
from ettap.errors import EttapError
from ettap.etrecord.arguments import is_by_method
from ettap.jobs.job import AnyInputs, Method, Options
from ettap.lowering.lowering import Lowering
from ettap.lowering.tapped import TapRequest
from ettap.model.exported import (
    Model,
    buffer_addresses,
    exported_model,
    first_output_only,
    reference_program,
)
from ettap.model.input_files import InputFiles
from ettap.model.quantize import checked_recipe, quantized, scheme_of
from ettap.partitioner_wrappers.tapping import TappingPartitioner


def methods_in(
    model: Model, inputs: AnyInputs, options: Options, backend: Backend
) -> dict[str, Method]:
    """If the inputs are given by method, so are the options that belong to one."""
    chosen = options.get("method")
    if inputs is None and isinstance(model, Mapping):
        inputs = dict.fromkeys(model)
    if not isinstance(inputs, Mapping) or not is_by_method(inputs):
        return {chosen or "forward": _method(model, chosen or "forward", inputs, options, backend)}
    if not inputs or (chosen and chosen not in inputs):
        raise EttapError(f"`inputs` has none for {chosen or 'any method'}. Give them by its name.")
    names = [chosen] if chosen else list(inputs)
    if len(names) > 1 and options.get("device_outputs") is not None:
        raise EttapError("device_outputs= are those of one method. Pass method=.")

    def own_options(name: str) -> Any:
        own: dict[str, Any] = dict(options)
        for key in ("kwargs", "dynamic_shapes", "calibration"):
            if own.get(key) is not None:
                if not isinstance(own[key], Mapping) or not own[key].keys() <= inputs.keys():
                    raise EttapError(f"`inputs` is a dict by method, so {key}= must be one too.")
                own[key] = own[key].get(name)
        return own

    return {name: _method(model, name, inputs[name], own_options(name), backend) for name in names}


def _method(model: Model, name: str, inputs: Any, options: Options, backend: Backend) -> Method:
    get: Any = options.get
    tell = get("progress") or (lambda step: None)
    recipe = checked_recipe(get("quantize"), backend) if get("quantize") else None
    tell("Exporting")
    shapes = get("dynamic_shapes")
    given = exported_model(model, inputs, kwargs=get("kwargs"), dynamic_shapes=shapes, method=name)
    if get("first_output_only"):
        given = first_output_only(given)
    subject, scheme, reference = given, None, get("reference")
    if recipe:
        tell("Quantizing")
        calibration = get("calibration")
        is_all = calibration is not None or not isinstance(inputs, InputFiles)
        scheme = scheme_of(given, recipe, backend, calibration if is_all else inputs)
        subject = quantized(given, scheme)
        reference = given.exported if reference is None else reference
    if reference is not None:
        reference = reference_program(reference, given.arguments(given.calls[0]), shapes, name)
    addresses = buffer_addresses(model, name)
    return Method(given, subject, scheme, reference, buffer_addresses=addresses).fed_by(inputs)


def stock_lowering(
    backend: Backend, options: Options, methods: Mapping[str, Method]
) -> tuple[Lowering, TapRequest]:
    """The partitioner of a lowering script can be given as it is, tapped or not."""
    given, subjects = options.get("partitioner"), [method.subject for method in methods.values()]
    if given is None and backend.partitioner_for:
        given = backend.partitioner_for([subject.exported for subject in subjects])
    elif given is None:
        if backend.partitioner is None:
            raise EttapError(f"{backend.title} has no default partitioner. Pass partitioner=.")
        given = backend.partitioner(any(subject.is_quantized for subject in subjects))
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed:
        raise EttapError("partitioner= is an empty list. Give at least one.")
    tapping = [p if isinstance(p, TappingPartitioner) else TappingPartitioner(p) for p in listed]
    passes, config = options.get("transform_passes"), options.get("compile_config")
    if options.get("partitioner") is None:
        passes, config = (
            _followed_by(passes, backend.passes(), methods),
            config or backend.compile_config(),
        )
    inner = [each.inner for each in tapping]
    lowering = Lowering(backend, inner, passes, config, options.get("backend_config"))
    return lowering, TapRequest(tapping[0].taps, tapping[0].tap_budget)


def _followed_by(given: Any, own: Sequence[Any], methods: Iterable[str]) -> Any:
    """The user's passes, and then the backend's."""
    if not own:
        return given
    if isinstance(given, Mapping):
        return {name: _followed_by(given.get(name), own, ()) for name in methods}
    return [*(given if isinstance(given, Sequence) else filter(None, [given])), *own]
