"""TFLite's subgraphs, resource variables and hash tables."""

from __future__ import annotations

from functools import partial
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.tflite.tensors import to_dtype
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL
from graphferry.mappings import tflite_op
from graphferry.mappings.tensorflow import tables
from graphferry.mappings.tensorflow.state import Variable
from graphferry.mappings.tflite.site import Site


def _truth(*results: Any) -> Value:
    if len(results) != 1 or not isinstance(results[0], Value) or results[0].dtype != BOOL:
        raise GraphFerryError("its condition must be one bool")
    return ops.scalar(results[0])


@tflite_op("IF", op=ops.if_op)
def if_else(
    condition: Value, *args: Any, then_subgraph_index: int, else_subgraph_index: int, site: Site
) -> list[Any]:
    branches = (partial(site.call, i, args) for i in (then_subgraph_index, else_subgraph_index))
    return site.store.cond(_truth(condition), *branches)


@tflite_op("STABLEHLO_CASE")
def case(
    index: Value, *args: Any, branch_subgraph_indices: tuple[int, ...], site: Site
) -> list[Any]:
    if not branch_subgraph_indices:
        raise GraphFerryError("it has no branches")
    branches = [partial(site.call, branch, args) for branch in branch_subgraph_indices]
    return site.store.switch(ops.scalar(index), branches)


@tflite_op("WHILE", "STABLEHLO_WHILE", op=ops.while_op)
def while_loop(
    *initial: Any, cond_subgraph_index: int, body_subgraph_index: int, site: Site
) -> list[Any]:
    return site.store.while_loop(
        lambda *state: _truth(*site.call(cond_subgraph_index, state)),
        lambda *state: site.call(body_subgraph_index, state),
        initial,
    )


@tflite_op("CALL")
def call(*args: Any, subgraph: int, site: Site) -> list[Any]:
    return site.call(subgraph, args)


@tflite_op(
    "STABLEHLO_COMPOSITE",
    ignores=["name", "composite_attributes", "composite_attributes_format", "version"],
)
def composite(*args: Any, decomposition_subgraph_index: int, site: Site) -> list[Any]:
    return site.call(decomposition_subgraph_index, args)


@tflite_op("CALL_ONCE", ignores=["init_subgraph_index"])
def call_once() -> tuple[()]:
    """The importer has run its subgraph already, to find the starting state."""
    return ()


@tflite_op("VAR_HANDLE")
def variable(*, container: str, shared_name: str, site: Site) -> Variable:
    def make() -> Variable:
        name = "/".join(filter(None, [container, shared_name])) or "variable"
        return Variable(site.store.slot(name), is_reference=False)

    return site.store.shared(("variable", container, shared_name), make)


@tflite_op("READ_VARIABLE")
def read_variable(variable: Variable) -> Value:
    if not variable.slot.has_value:
        raise GraphFerryError(f"the variable {variable.slot.name!r} is read before it is assigned")
    return variable.slot.read()


@tflite_op("ASSIGN_VARIABLE")
def assign_variable(variable: Variable, value: Value) -> tuple[()]:
    variable.slot.write(value)
    return ()


@tflite_op("HASHTABLE")
def hash_table(*, table_id: int, key_dtype: str, value_dtype: str, site: Site) -> tables.Table:
    dtypes: Any = {"key_dtype": to_dtype(key_dtype), "value_dtype": to_dtype(value_dtype)}
    return tables.fixed_table(site=site, shared_name=f"table_{table_id}", **dtypes)  # type: ignore[arg-type]


@tflite_op("HASHTABLE_SIZE")
def hash_table_size(table: tables.Table) -> Value:
    return ops.shape_of(table.read()[0])


tflite_op("HASHTABLE_IMPORT")(tables.fill)
tflite_op("HASHTABLE_FIND")(tables.find)
