"""Any report comes back from its file as it was."""

import dataclasses
import json
import types
import typing
from pathlib import Path

import jsonschema
from hypothesis import given, settings
from hypothesis import strategies as st

import ettap

SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "report.schema.json").read_text())
PLAIN = {
    float: st.sampled_from([float("nan"), float("inf"), -float("inf")]) | st.floats(),
    str: st.text(max_size=4) | st.sampled_from(["NaN", "caf\udce9.py"]),
}


def values(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return st.builds(kind, **{f.name: values(hints[f.name]) for f in dataclasses.fields(kind)})
    if origin in (types.UnionType, typing.Union):
        return st.one_of(*map(values, arguments))
    if origin is list or (origin is tuple and arguments[-1] is ...):
        return st.lists(values(arguments[0]), min_size=1, max_size=2).map(origin)
    if origin is tuple:
        return st.tuples(*map(values, arguments))
    return PLAIN.get(kind, st.from_type(kind))


@settings(max_examples=50)
@given(values(ettap.Report))
def test_a_round_trip(tmp_path_factory, report):
    path = tmp_path_factory.mktemp("report") / "r.json"

    report.to_json(path)

    jsonschema.validate(json.loads(path.read_text(), parse_constant=lambda word: 1 / 0), SCHEMA)
    assert repr(dataclasses.asdict(ettap.Report.load(path))) == repr(dataclasses.asdict(report))
