"""ettap, the numerical debugger for ExecuTorch.

Names are imported on first use, so that the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ettap.errors import EttapError, EttapWarning

if TYPE_CHECKING:
    from ettap import metrics, taps, testing
    from ettap.api import ablate, diagnose, extract, fix, repro
    from ettap.comparing.api import diff
    from ettap.diagnosis.analyze import analyze
    from ettap.etrecord.comparator import comparator
    from ettap.etrecord.etrecord import save_etrecord
    from ettap.model.quantize import stock_quantizer
    from ettap.partitioner_wrappers.configuring import configured
    from ettap.partitioner_wrappers.relowering import tap
    from ettap.partitioner_wrappers.restricting import ExcludingPartitioner, FlagBasedPartitioner
    from ettap.partitioner_wrappers.tapping import TappingPartitioner
    from ettap.passes.excluding_quantizer import ExcludingQuantizer
    from ettap.passes.flag_nodes import FlagNodes
    from ettap.passes.mixed_quantizer import MixedQuantizer
    from ettap.passes.resolve_debug_handle import ResolveDebugHandle
    from ettap.recording.recording import capture
    from ettap.report.report import Report
    from ettap.targets.api import run

__version__ = "0.1.0"

__all__ = [
    "EttapError",
    "EttapWarning",
    "ExcludingPartitioner",
    "ExcludingQuantizer",
    "FlagBasedPartitioner",
    "FlagNodes",
    "MixedQuantizer",
    "Report",
    "ResolveDebugHandle",
    "TappingPartitioner",
    "ablate",
    "analyze",
    "capture",
    "comparator",
    "configured",
    "diagnose",
    "diff",
    "extract",
    "fix",
    "metrics",
    "repro",
    "run",
    "save_etrecord",
    "stock_quantizer",
    "tap",
    "taps",
    "testing",
]

_HOMES = {
    "ExcludingPartitioner": "partitioner_wrappers.restricting",
    "ExcludingQuantizer": "passes.excluding_quantizer",
    "FlagBasedPartitioner": "partitioner_wrappers.restricting",
    "FlagNodes": "passes.flag_nodes",
    "MixedQuantizer": "passes.mixed_quantizer",
    "Report": "report.report",
    "ResolveDebugHandle": "passes.resolve_debug_handle",
    "TappingPartitioner": "partitioner_wrappers.tapping",
    "ablate": "api",
    "analyze": "diagnosis.analyze",
    "capture": "recording.recording",
    "comparator": "etrecord.comparator",
    "configured": "partitioner_wrappers.configuring",
    "diagnose": "api",
    "diff": "comparing.api",
    "extract": "api",
    "fix": "api",
    "repro": "api",
    "run": "targets.api",
    "save_etrecord": "etrecord.etrecord",
    "stock_quantizer": "model.quantize",
    "tap": "partitioner_wrappers.relowering",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"ettap.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"ettap.{name}")
    raise AttributeError(f"module 'ettap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
