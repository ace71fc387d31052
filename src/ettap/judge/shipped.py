"""The verdict on the user's own .pte: whether the host shows its fault, or only the device."""

from collections.abc import Iterator

from ettap.measure.evidence import Evidence
from ettap.noise.constants import SAME_FAULT_DB
from ettap.report.types import Runs, Shipped

_PROBLEMS = {
    "host": "of the shipped file are wrong on the host",
    "device": "of the shipped file are wrong only on the device; on the host they are right",
    "both": "of the shipped file are wrong, and the host shows the same fault as the device",
    "both, differently": "of the shipped file are wrong on the host, and otherwise on the device",
    "unknown": "of the shipped file are wrong on the device; the host cannot run it",
}


_IN_SIMULATION = {
    "host": "of the shipped file are wrong in simulation",
    "device": "are wrong on the device and right in simulation, so the converter does not explain "
    "what the device gave",
    "both": "are wrong on the device as they are in simulation, so the converter explains what "
    "the device gave",
    "both, differently": "are wrong in simulation, and otherwise on the device, so the converter "
    "explains at most a part of what the device gave",
}


def shipped_of(evidence: Evidence) -> Shipped | None:
    def tally(on_device: bool) -> Runs | None:
        runs = [c for c in evidence.comparisons if (c.check, c.on_device) == ("shipped", on_device)]
        wrong = sum(bool(run.problems) for run in runs)
        return Runs(len(runs), wrong, min(run.sqnr for run in runs)) if runs else None

    host, device = tally(False), tally(True)
    if not (host or device or evidence.planned.get("shipped")):
        return None
    if not (device and device.wrong):
        return Shipped("host" if host and host.wrong else "neither", host, device)
    if not (host and host.wrong):
        return Shipped("device", host, device)
    is_same = (evidence.shipped_gap or 0) > device.sqnr + SAME_FAULT_DB
    return Shipped("both" if is_same else "both, differently", host, device)


def problem(shipped: Shipped, is_simulated: bool) -> str:
    if is_simulated and shipped.host:
        return _IN_SIMULATION[shipped.wrong_on]
    return _PROBLEMS[shipped.wrong_on if shipped.host else "unknown"]


def notes(shipped: Shipped, *, is_explained: bool, tapped_on_device: bool) -> Iterator[str]:
    if any(runs and 0 < runs.wrong < runs.count for runs in (shipped.host, shipped.device)):
        yield "The fault comes and goes. More repeats give the taps more chances."
    if is_explained:
        return
    if shipped.wrong_on == "device" and not tapped_on_device:
        yield "To name the layer, run the taps on the device: pass a runner."
    elif shipped.wrong_on != "device":
        yield (
            "The program that was lowered here is right, so the shipped file was made "
            "otherwise: from another model, other weights, passes or partitioner settings, or by "
            "another version of ExecuTorch. Pass the same ones."
        )
