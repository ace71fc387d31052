"""Tables: the units that calculate on constants alone, such as the sines of the positions.

A table goes to a delegate only with a layer that reads it. So before a search blames that layer,
it tries it without its tables.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.export import ExportedProgram

from ettap.judge.wording import with_advice
from ettap.measure.layers import culprit_of
from ettap.passes.graph.nodes import all_operators, constant_nodes
from ettap.passes.graph.stretches import Stretch, stretch_of
from ettap.passes.graph.units import Unit, constant_units
from ettap.report.types import Culprit


def tables_of(edge: ExportedProgram) -> list[Unit]:
    constants = constant_nodes(edge.graph, edge.graph_signature)
    return constant_units(all_operators(edge.graph_module), constants)


def table_at_fault(
    edge: ExportedProgram, readers: Sequence[Unit], passes_without: Callable[[list[Unit]], bool]
) -> Unit | None:
    """If the readers fail only with their tables delegated: the first of those that has to go."""
    computed = set(edge.graph.nodes) - constant_nodes(edge.graph, edge.graph_signature)
    read = {each for unit in readers for node in unit for each in stretch_of(node, computed)}
    tables = [table for table in tables_of(edge) if table[-1] in read]
    if not (tables and passes_without(tables)):
        return None
    count = bisect.bisect_left(range(len(tables)), True, key=lambda n: passes_without(tables[:n]))
    return tables[count - 1] if count else None


def in_place_of(reader: Culprit, table: Unit) -> Culprit:
    """The table as the culprit. A layer that mishandles a constant would look the same."""
    problem = f"(or else the layer that reads it) {reader.problem}"
    witness = "delegated with what reads it, it does this, and on portable kernels it does not"
    own = culprit_of(Stretch.of(table), "backend", problem, witness=witness, effect=reader.effect)
    needs = tuple(dict.fromkeys((*reader.needs, *reader.modules)))
    return replace(with_advice(own), method=reader.method, needs=needs)
