"""Building the ops of a StableHLO module, or one op by itself, in the current graph."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, NoOpNameFoundException, counted
from graphferry.formats.stablehlo.records import Block, Module, Operation, Quantized, ValueType
from graphferry.graph import Source, TensorType, Value, current_builder
from graphferry.graph.builder import count_expansion
from graphferry.graph.dtypes import Array, dtype_name, is_float
from graphferry.graph.types import compatible, static_size
from graphferry.limits import check_limit
from graphferry.mappings import stablehlo_table
from graphferry.mappings.stablehlo.broadcasting import (
    TAKE_BROADCASTS,
    Broadcast,
    elementwise,
    whole,
)
from graphferry.mappings.stablehlo.elementwise import ELEMENTWISE
from graphferry.mappings.stablehlo.site import Context, Region, Site

_CUSTOM_CALL = "stablehlo.custom_call"
_CONFIGS = ("backend_config", "mhlo.backend_config", "mhlo.attributes", "tf.backend_config")
_CALLING_CONVENTION = {
    "api_version",
    "call_target_name",
    "called_computations",
    "has_side_effect",
    "indices_of_shape_operands",
    "operand_layouts",
    "output_operand_aliases",
    "result_layouts",
    "xla_shape",
}
_FORMER_NAMES = {"@mhlo.topk": "chlo.top_k"}
_MAY_HAVE_EFFECTS = ("@", "func.", "stablehlo.while", "stablehlo.case", "stablehlo.if")


def apply_op(
    name: str,
    operands: Sequence[Any],
    attrs: Mapping[str, Any],
    results: Sequence[TensorType | None],
    regions: Sequence[Region] = (),
) -> list[Value]:
    """The results, of the types `results`, of one op such as "stablehlo.gather"."""
    return [whole(y) for y in _apply(name, operands, attrs, Site(results, regions))]


def _apply(name: str, operands: Sequence[Any], attrs: Mapping[str, Any], site: Site) -> list[Any]:
    if (mapping := stablehlo_table().find(name)) is None:
        raise NoOpNameFoundException(f"StableHLO op {name!r} has no mapping", {name: []})
    empty = [
        type
        for type in site.results
        if type and static_size(type.shape) == 0 and None not in (type.shape or ())
    ]
    if len(empty) == len(site.results) > 0 and not name.startswith(_MAY_HAVE_EFFECTS):
        return [Broadcast(ops.zero(type.dtype), type.shape or ()) for type in empty]
    # An attribute with a dialect's prefix is an annotation, which MLIR itself may drop.
    apply = partial(
        mapping.apply, attrs=attrs, implied=[key for key in attrs if "." in key], site=site
    )
    if name in ELEMENTWISE:
        ys = elementwise(apply, operands)
    else:
        ys = apply(operands if name in TAKE_BROADCASTS else [whole(x) for x in operands])
    ys = [ys] if isinstance(ys, Value | Broadcast) else ys
    if site.results == [None] and len(ys) > 1:
        ys = [tuple(ys)]
    if len(ys) != len(site.results):
        raise GraphFerryError(f"it declares {counted(len(site.results), 'result')}, not {len(ys)}")
    return [_checked(y, type) for y, type in zip(ys, site.results, strict=True)]


def _checked(y: Any, type: TensorType | None) -> Any:
    if type is None:
        return y
    tensor = y.small if isinstance(y, Broadcast) else y
    if tensor.dtype != type.dtype or (tensor is y and not compatible(y.shape, type.shape)):
        raise GraphFerryError(f"it should give {type}, but gives {tensor.type}")
    return ops.ensure_shape(y, type.shape) if tensor is y else y


def _op_type(operation: Operation) -> str:
    if operation.name != _CUSTOM_CALL:
        return operation.name
    name = f"@{operation.attrs['call_target_name']}"
    # Before there were composites, JAX passed CHLO's ops through as custom calls.
    return _FORMER_NAMES.get(name, name.replace("@mhlo.", "chlo.", 1))


def _numbers_type(type: ValueType) -> TensorType | None:
    return TensorType(type.scale.dtype, type.storage.shape) if isinstance(type, Quantized) else type


def _levels(x: Value, type: Quantized) -> Value:
    levels = ops.quantize(x, type.scale, type.zero)
    return ops.clip(levels, *type.bounds) if type.bounds else levels


class Translation:
    """One call of a module. Its nodes are named after the caller's, as in `caller/add_12`."""

    def __init__(self, module: Module, caller: str, context: Context) -> None:
        self._module, self._caller = module, caller
        devices = [module.attrs.get(f"mhlo.num_{kind}", 1) for kind in ("replicas", "partitions")]
        self._context = replace(
            context,
            devices=max(count if isinstance(count, int) else 1 for count in devices),
            is_from_jax="jax.uses_shape_polymorphism" in module.attrs,
        )
        self._depth = self._count = 0
        self._weights: dict[int, dict[str, Value]] = defaultdict(dict)
        """The weights that each of the module's arrays has become, by its id and their names."""

    def call(self, name: str, *args: Any) -> list[Any]:
        check_limit("call_depth", self._depth + 1, "the depth of calls")
        self._depth += 1
        try:
            return self._run(self._module.functions[name], ChainMap(), args)
        finally:
            self._depth -= 1

    def _region(self, block: Block, outer: ChainMap[int, Any], *args: Any) -> list[Any]:
        return [whole(y) for y in self._run(block, outer, args)]

    def _run(self, block: Block, outer: ChainMap[int, Any], args: Sequence[Any]) -> list[Any]:
        if len(args) != len(block.arguments):
            raise GraphFerryError(
                f"it takes {counted(len(block.arguments), 'argument')}, not {len(args)}"
            )
        values = outer.new_child(dict(zip(block.arguments, args, strict=True)))
        for operation in block.operations:
            self._count += 1
            check_limit("nodes", self._count, "the number of StableHLO ops")
            with current_builder().at(self._source(operation)):
                values.update(
                    zip(operation.results, self._translate(operation, values), strict=True)
                )
        return [values[number] for number in block.returned]

    def _source(self, operation: Operation) -> Source:
        op_type = _op_type(operation)
        number = f"_{operation.results[0]}" if operation.results else ""
        return Source(f"{self._caller}/{op_type.rpartition('.')[2].lstrip('@')}{number}", op_type)

    def _function(self, name: Any) -> Region:
        if not isinstance(name, str) or name not in self._module.functions:
            raise GraphFerryError(f"the module has no function {name!r}")
        return partial(self.call, name)

    def _translate(self, operation: Operation, values: ChainMap[int, Any]) -> list[Any]:
        name, attrs = _op_type(operation), dict(operation.attrs)
        if stablehlo_table().find(name) is None:
            raise self._unmapped()
        operands = [values[number] for number in operation.operands]
        regions: list[Region] = [
            partial(self._region, block, values) for block in operation.regions
        ]
        called = [attrs.pop(key) for key in ("callee", "decomposition") if key in attrs]
        regions += map(self._function, called)
        if operation.name == _CUSTOM_CALL:
            functions = [
                self._module.functions.get(key) for key in attrs.get("called_computations", ())
            ]
            regions += [partial(self._region, block, ChainMap()) for block in functions if block]
            shapes = np.ravel(attrs.get("indices_of_shape_operands", ())).tolist()
            operands = [x for position, x in enumerate(operands) if position not in shapes]
            attrs = _custom_call_attrs(attrs)
        types = [self._module.types[number] for number in operation.results]
        if name == "stablehlo.constant":
            return [self._constant(attrs, types[0])]
        site = Site([_numbers_type(type) for type in types], regions, self._context)
        if name == "stablehlo.bitcast_convert":
            return [self._bitcast(operands[0], self._module.types[operation.operands[0]], types[0])]
        ys = _apply(name, operands, attrs, site)
        return [
            ops.dequantize(_levels(whole(y), type), type.scale, type.zero)
            if isinstance(type, Quantized)
            else y
            for y, type in zip(ys, types, strict=True)
        ]

    def _constant(self, attrs: Mapping[str, Any], type: ValueType) -> Any:
        """A tensor of floats, or of levels, is named, which makes it one of the model's weights."""
        stored = type.storage if isinstance(type, Quantized) else type
        (y,) = _apply("stablehlo.constant", [], attrs, Site([stored]))
        if isinstance(y, Value) and y.known.size > 1 and (is_float(y.dtype) or stored is not type):
            y = self._weight(attrs["value"])
        return ops.dequantize(whole(y), type.scale, type.zero) if isinstance(type, Quantized) else y

    def _weight(self, array: Array) -> Value:
        """One for each op, however often its function is called. The file stores equal ones once."""
        name, equals = current_builder().source.name, self._weights[id(array)]
        if name not in equals:
            count_expansion(array.nbytes if equals else 0)
            equals[name] = ops.constant(array, name=name)
        return equals[name]

    def _bitcast(self, x: Any, source: ValueType, target: ValueType) -> Any:
        """Alone among the ops, it sees the levels of a quantised tensor, and not its numbers."""
        x = _levels(whole(x), source) if isinstance(source, Quantized) else x
        stored = target.storage if isinstance(target, Quantized) else target
        (y,) = _apply("stablehlo.bitcast_convert", [x], {}, Site([stored]))
        return (
            ops.dequantize(whole(y), target.scale, target.zero)
            if isinstance(target, Quantized)
            else y
        )

    def _unmapped(self) -> NoOpNameFoundException:
        missing = defaultdict(list)
        for block in self._module.functions.values():
            for operation in block.walk():
                if stablehlo_table().find(op_type := _op_type(operation)) is None:
                    missing[op_type].append(self._source(operation).name)
        headline = (
            f"node {self._caller!r} holds {counted(len(missing), 'StableHLO op')} with no mapping"
        )
        return NoOpNameFoundException.listing(headline, missing)


def _custom_call_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of the target, wherever the call's convention keeps them."""
    own = {key: attr for key, attr in attrs.items() if key not in _CALLING_CONVENTION}
    for key in _CONFIGS:
        config = own.pop(key, "")
        own |= config if isinstance(config, dict) else {"backend_config": config} if config else {}
    return own


def call_module(
    module: Module, args: Sequence[Value], caller: str, context: Context
) -> list[Value]:
    """The tensors that `main` returns for `args`. Tokens are supplied and dropped here."""
    if (main := module.functions.get("main")) is None:
        raise GraphFerryError("the module has no function 'main'")
    types = [module.types[number] for number in main.arguments]
    if len(args) != (count := sum(type is not None for type in types)):
        raise GraphFerryError(f"the module takes {counted(count, 'tensor')}, not {len(args)}")
    given = iter(args)
    inputs = [
        ops.constant(False) if type is None else _argument(next(given), type) for type in types
    ]
    outputs = Translation(module, caller, context).call("main", *inputs)
    pairs = zip(outputs, (module.types[number] for number in main.returned), strict=True)
    return [
        _levels(whole(y), type) if isinstance(type, Quantized) else whole(y)
        for y, type in pairs
        if type is not None
    ]


def _argument(x: Value, type: TensorType | Quantized) -> Value:
    stored = type.storage if isinstance(type, Quantized) else type
    if x.dtype != stored.dtype:
        raise GraphFerryError(f"the module takes {dtype_name(stored.dtype)}, but is given {x.type}")
    x = ops.ensure_shape(x, stored.shape)
    return ops.dequantize(x, type.scale, type.zero) if isinstance(type, Quantized) else x
