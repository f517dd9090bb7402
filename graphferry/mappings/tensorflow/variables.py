"""TensorFlow's variables: the reference kind of TensorFlow 1, and the resource kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import DType
from graphferry.graph.types import merge_shapes
from graphferry.mappings import tensorflow_op
from graphferry.mappings.tensorflow.indexing import scatter
from graphferry.mappings.tensorflow.state import Site, Variable

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The `shared_name` with which TensorFlow asks for a resource that is not shared."""

Update = Callable[..., Value]


def shared_name_of(site: Site, shared_name: str) -> str:
    return site.name if shared_name in ("", _ANONYMOUS) else shared_name


def _declaration(is_reference: bool) -> Callable[..., Variable]:
    def mapping(*, container: str, shared_name: str, site: Site) -> Variable:
        name = shared_name_of(site, shared_name)
        return site.store.shared(
            ("variable", container, name),
            lambda: Variable(site.store.slot(f"{name}:0"), is_reference),
        )

    return mapping


tensorflow_op("Variable", "VariableV2", ignores=["shape"])(_declaration(is_reference=True))
tensorflow_op("VarHandleOp", ignores=["shape", "dtype", "debug_name", "allowed_devices"])(
    _declaration(is_reference=False)
)


@tensorflow_op("ReadVariableOp")
def read(variable: Variable | Value) -> Value:
    """Freezing leaves some ops pointing at the constant that replaced their variable."""
    return variable if isinstance(variable, Value) else variable.slot.read()


@tensorflow_op("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(variable: Variable | Value) -> Value:
    return ops.constant(isinstance(variable, Value) or variable.slot.has_value)


@tensorflow_op("DisableCopyOnRead")
def disable_copy_on_read(variable: Variable) -> None:
    return None


def _assigned(variable: Variable | Value, value: Value) -> Any:
    """What an update returns: the variable again if it is a reference, and nothing otherwise."""
    if isinstance(variable, Value):
        return value
    variable.slot.write(value)
    return variable if variable.is_reference else None


@tensorflow_op("Assign", "AssignVariableOp", ignores=["use_locking"])
def assign(variable: Variable | Value, value: Value, *, validate_shape: bool) -> Any:
    if validate_shape and (isinstance(variable, Value) or variable.slot.has_value):
        value = ops.ensure_shape(value, merge_shapes(read(variable).shape, value.shape))
    return _assigned(variable, value)


def _at_rows(reduction: str, prepare: Update = lambda updates: updates) -> Update:
    def update(x: Value, indices: Value, updates: Value) -> Value:
        shape = ops.concat(ops.shape_of(indices), ops.shape_of(x)[1:])
        updates = ops.broadcast_to(updates, shape) if updates.rank == 0 else updates
        return scatter(x, indices[..., None], prepare(updates), reduction)

    return update


def _at_coordinates(reduction: str, prepare: Update = lambda updates: updates) -> Update:
    def update(x: Value, indices: Value, updates: Value, bad_indices_policy: str) -> Value:
        return scatter(x, indices, prepare(updates), reduction, bad_indices_policy)

    return update


def _divide_rows(x: Value, indices: Value, updates: Value) -> Value:
    return x / _at_rows("mul")(ops.full_like(x, 1), indices, updates)


def _in_place(update: Update) -> Callable[..., Any]:
    def mapping(
        variable: Variable | Value, *operands: Value, bad_indices_policy: str | None = None
    ) -> Any:
        policy = () if bad_indices_policy is None else (bad_indices_policy,)
        return _assigned(variable, update(read(variable), *operands, *policy))

    return mapping


UPDATES: dict[tuple[str, str], Update] = {
    ("AssignAdd", "AssignAddVariableOp"): ops.add,
    ("AssignSub", "AssignSubVariableOp"): ops.subtract,
    ("ScatterUpdate", "ResourceScatterUpdate"): _at_rows("update"),
    ("ScatterAdd", "ResourceScatterAdd"): _at_rows("add"),
    ("ScatterSub", "ResourceScatterSub"): _at_rows("add", ops.neg),
    ("ScatterMul", "ResourceScatterMul"): _at_rows("mul"),
    ("ScatterDiv", "ResourceScatterDiv"): _divide_rows,
    ("ScatterMin", "ResourceScatterMin"): _at_rows("min"),
    ("ScatterMax", "ResourceScatterMax"): _at_rows("max"),
    ("ScatterNdUpdate", "ResourceScatterNdUpdate"): _at_coordinates("update"),
    ("ScatterNdAdd", "ResourceScatterNdAdd"): _at_coordinates("add"),
    ("ScatterNdSub", "ResourceScatterNdSub"): _at_coordinates("add", ops.neg),
    ("ScatterNdMin", "ResourceScatterNdMin"): _at_coordinates("min"),
    ("ScatterNdMax", "ResourceScatterNdMax"): _at_coordinates("max"),
}
for names, update in UPDATES.items():
    tensorflow_op(*names, ignores=["use_locking"])(_in_place(update))


@tensorflow_op("ResourceGather", ignores=["validate_indices"])
def gather(variable: Variable | Value, indices: Value, *, batch_dims: int) -> Value:
    batch_dims += indices.ndim if batch_dims < 0 else 0
    return ops.gather(read(variable), indices, batch_dims, batch_dims, wrap=False)


@tensorflow_op("ResourceGatherNd")
def gather_nd(variable: Variable | Value, indices: Value) -> Value:
    return ops.gather_nd(read(variable), indices, wrap=False)


@tensorflow_op("VariableShape")
def shape(variable: Variable | Value, *, out_type: DType) -> Value:
    return ops.cast(ops.shape_of(read(variable)), out_type)


@tensorflow_op("StridedSliceAssign", "ResourceStridedSliceAssign")
def assign_to_slice(variable: Variable | Value, *operands: Value, **attrs: Any) -> Any:
    updated = tensorflow_op.mappings["TensorStridedSliceUpdate"][-1].apply(
        [read(variable), *operands], attrs, implied=("T", "Index")
    )
    return _assigned(variable, updated)
