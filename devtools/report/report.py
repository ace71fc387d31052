"""The report, and its stored form."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import pydantic

from ettap._files import StrPath, existing, replacing
from ettap.devtools.report.findings import (
    Cause,
    Culprit,
    Fidelity,
    OutputCheck,
    Row,
    Shipped,
    Unmatched,
    Verdict,
)
from ettap.errors import EttapError

FORMAT = "ettap-report"
FORMAT_VERSION = 1


@pydantic.with_config(pydantic.ConfigDict(ser_json_inf_nan="strings"))
@dataclass(frozen=True, repr=False)
class Report:
    """What `diagnose` or `analyze` found. Print it to read it."""

    verdict: Verdict
    fidelity: Fidelity
    """Whether the taps left the outputs alone."""
    builds: int
    """How many lowerings this took."""
    culprits: list[Culprit]
    """Worst first."""
    causes: list[Cause]
    doubts: list[str]
    """What keeps a run without a culprit from being called healthy."""
    notes: list[str]
    outputs: OutputCheck
    rows: list[Row]
    quantization: list[Culprit]
    """Each layer's loss against the float model, the largest first."""
    unmatched: list[Unmatched]
    shipped: Shipped | None = None

    def __repr__(self) -> str:
        from ettap.devtools.report.text import as_text

        return as_text(self)

    def to_dataframe(self) -> Any:
        """The rows as a `pandas.DataFrame`, with columns such as `local_sqnr`."""
        import pandas

        return pandas.json_normalize([asdict(row) for row in self.rows], sep="_")

    def to_json(self, path: StrPath) -> None:
        fields = json.loads(pydantic.TypeAdapter(Report).dump_json(self))
        text = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **fields}, indent=1)
        with replacing(path) as scratch:
            scratch.write_text(text + "\n")

    @staticmethod
    def load(path: StrPath) -> "Report":
        """Read what `to_json` wrote."""
        try:
            data = json.loads(existing(path, "report").read_bytes())
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise ValueError("it is JSON of another kind")
            if data.get("version") != FORMAT_VERSION:
                raise EttapError(
                    f"{str(path)!r} has format version {data.get('version')!r}, and this ettap "
                    f"reads version {FORMAT_VERSION}. Upgrade ettap."
                )
            return pydantic.TypeAdapter(Report).validate_python(data)
        except ValueError as error:
            raise EttapError(
                f"{str(path)!r} is not a whole ettap report ({str(error).splitlines()[0]}). "
                "Give a file that Report.to_json or --json wrote."
            ) from error
