"""The report, and its stored form."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import pydantic

from ettap._files import StrPath, existing, write_text
from ettap._limits import REPORT_FILE
from ettap.errors import EttapError
from ettap.report import html
from ettap.report.tables import as_csv
from ettap.report.text import as_text, report_markdown, report_parts
from ettap.report.types import (
    Cause,
    Continuation,
    Culprit,
    Error,
    Failure,
    Fidelity,
    Language,
    Loss,
    Mismatch,
    ModelSummary,
    OutputCheck,
    OutputsOnCore,
    ProgramSummary,
    Row,
    Shipped,
    Step,
    Unmatched,
    Verdict,
)

FORMAT = "ettap-report"
FORMAT_VERSION = 5
"""Earlier versions lack only fields that have defaults, and some kinds and statuses."""
_LISTS = ("culprits", "causes", "doubts", "notes", "rows", "quantization", "unmatched")
_ERRORS = ("local", "accumulated")
_BY_CORE = ("status", "local_sqnr")
_COLUMNS = [
    *(each.name for each in fields(Row) if each.name not in (*_ERRORS, "detail", "cores")),
    *(f"{error}_{each.name}" for error in _ERRORS for each in fields(Error)),
]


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
    """Each layer's loss against the float model, the most harmful first."""
    unmatched: list[Unmatched]
    shipped: Shipped | None = None
    failure: Failure | None = None
    """Set if the program does not lower, load or run. Then there are no rows."""
    calls: int = 1
    simulated: bool = False
    """Whether the converted program was evaluated, and the backend's runtime was not run."""
    trials: int = 0
    """How many lowerings of single culprits the search of the converter's passes took."""
    text: Continuation | None = None
    """With a prompt."""
    loss: Loss | None = None
    """With a float model."""
    curve: tuple[Step, ...] = ()
    """If `fix` has searched for a mix of precisions."""
    language: Language | None = None
    """With a prompt or a text: of the method that is furthest from its reference."""
    cores: tuple[OutputsOnCore, ...] = ()
    """If it ran on several emulated cores. What is not told apart by core is of the worst."""
    program: ProgramSummary | None = None
    models: dict[str, ModelSummary] = field(default_factory=dict)
    """By method. This and `program` are for `diff`."""
    outputs_by_method: dict[str, OutputCheck] = field(default_factory=dict)
    """If there are several methods. `outputs` is then the worst of these."""

    @staticmethod
    def of_failure(failure: Failure | None) -> "Report":
        """Faulty, and without rows."""
        empty: Any = {name: [] for name in _LISTS}
        return Report(
            "faulty", "unchecked", 1, outputs=OutputCheck(math.nan), failure=failure, **empty
        )

    def __repr__(self) -> str:
        return as_text(report_parts(self))

    def in_full(self) -> str:
        """The printed report with every row, even if it is healthy."""
        return as_text(report_parts(self, all_rows=True))

    def _repr_html_(self) -> str:
        """A notebook shows the page of `to_html`."""
        return html.in_a_frame(html.page(self))

    def to_dataframe(self) -> Any:
        """The rows as a `pandas.DataFrame`, with columns such as `local_sqnr`."""
        import pandas

        return pandas.DataFrame(self._records(), columns=self._columns())

    def _columns(self) -> list[str]:
        return _COLUMNS + [f"{each.core}_{name}" for each in self.cores for name in _BY_CORE]

    def _records(self) -> list[dict[str, Any]]:
        empty = dict.fromkeys(self._columns())
        return [empty | _flat(row) for row in self.rows]

    def to_html(self, path: StrPath) -> None:
        """One page, which needs no network."""
        write_text(path, html.page(self))

    def to_csv(self, path: StrPath) -> None:
        """The rows, with the columns of `to_dataframe`."""
        write_text(path, as_csv(self._columns(), self._records()))

    def to_markdown(self, path: StrPath) -> None:
        """What is printed, for an issue or a pull request."""
        write_text(path, report_markdown(self))

    def to_json(self, path: StrPath) -> None:
        """The whole report, as docs/report.schema.json describes it. Each row is one line."""
        # JSON has no NaN and no infinity, so they are written as strings.
        data = json.loads(json.dumps(asdict(self)), parse_constant=str)
        head = {"format": FORMAT, "version": FORMAT_VERSION, **data}
        rows = ",\n  ".join(map(json.dumps, head.pop("rows")))
        write_text(path, json.dumps(head, indent=1)[:-2] + f',\n "rows": [\n  {rows}\n ]\n}}\n')

    @staticmethod
    def load(path: StrPath) -> "Report":
        """Read what `to_json` wrote."""
        try:
            file = existing(path, "report", REPORT_FILE, kinds=["report"])
            data = json.loads(file.read_bytes(), object_hook=_mended)
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise ValueError("it is JSON of another kind")
            if data.get("version") not in range(1, FORMAT_VERSION + 1):
                raise EttapError(
                    f"{str(path)!r} has format version {data.get('version')!r}, and this ettap "
                    f"reads up to version {FORMAT_VERSION}. Upgrade ettap."
                )
            return pydantic.TypeAdapter(Report).validate_python(data)
        except (ValueError, RecursionError) as error:
            raise EttapError(
                f"{str(path)!r} is not a whole ettap report ({str(error).splitlines()[0]}). "
                "Give a file that Report.to_json or --json wrote."
            ) from error


def _mended(entry: dict[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 have null for a mismatch that is not finite."""
    if entry.keys() == {each.name for each in fields(Mismatch)}:
        return {key: math.nan if value is None else value for key, value in entry.items()}
    return entry


def _flat(row: Row) -> dict[str, Any]:
    errors = {
        f"{e}_{name}": value for e in _ERRORS for name, value in vars(getattr(row, e)).items()
    }
    cores = {f"{each.core}_{name}": getattr(each, name) for each in row.cores for name in _BY_CORE}
    return vars(row) | errors | cores
