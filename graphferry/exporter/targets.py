"""Rewriting a graph into another framework's ops. Each exporter adds a table of rules, and a writer.

A rule has the signature of the op that it exports. It builds the result from `native` nodes, from
other ops of ours, which are exported in turn, or from both. An op with no rule, or whose rule raises
`Inexpressible`, is replaced by its decomposition.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, InternalError, counted, printable
from graphferry.formats.advice import WaysRound, reachable, refusal, ways_round
from graphferry.graph import (
    Graph,
    Node,
    Op,
    Program,
    Shape,
    Source,
    TensorType,
    Type,
    Value,
    current_builder,
    inline,
    rewrite,
    subgraph,
)
from graphferry.graph.dtypes import BOOL, FLOAT32, INT64, DType, is_integer, is_narrow_float
from graphferry.graph.op import Attrs, as_value
from graphferry.graph.types import tensor_type
from graphferry.mappings import import_all

F = TypeVar("F", bound=Callable[..., Any])


class Inexpressible(Exception):
    """Raised by a rule, with the reason, for a form that the target cannot express."""


class MissingKernel(Inexpressible):
    """The target has the op, but not for this dtype. The rule is tried again on a wider one."""


def only_if(condition: object) -> None:
    """In a rule, leave the op to its decomposition unless `condition` holds."""
    if not condition:
        raise Inexpressible("the operator does not cover this form")


@dataclass(frozen=True, eq=False)
class Native:
    """One node of the target framework. It is the `spec` attribute of a native node."""

    op_type: str
    attrs: Mapping[str, Any]
    types: tuple[Type, ...]
    layout: tuple[bool, ...]
    """For each input position, whether it is given. Only those that are given are inputs."""


def _not_runnable(*inputs: Any, spec: Native) -> Any:
    raise GraphFerryError(f"{spec.op_type} only runs in its own framework")


NATIVE, NATIVE_EFFECT = (
    Op[..., Any](
        name="native",
        kernel=_not_runnable,
        types=lambda *inputs, spec: spec.types,
        has_effect=has_effect,
        is_registered=False,
    )
    for has_effect in (False, True)
)


@dataclass(frozen=True)
class Site:
    """What a rule can know beyond its op's arguments. It gets this if it has a parameter `site`."""

    results: tuple[Type, ...]
    """The types of the outputs of the node that is being exported."""
    opset: int

    @property
    def result(self) -> Type:
        return self.results[0]

    @property
    def shape(self) -> Shape:
        return tensor_type(self.result).shape


@cache
def _takes_site(rule: Callable[..., Any]) -> bool:
    return "site" in inspect.signature(rule).parameters


def native(
    op_type: str,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    result: Any,
    has_effect: bool = False,
) -> Any:
    """Add a node of the target framework. `None` among `inputs` is an omitted one.

    `result` is a type, a value to take the type of, a dtype if the shape is not known, or a list
    of those for several outputs.
    """
    types = tuple(map(_as_type, result if isinstance(result, list) else [result]))
    spec = Native(op_type, attrs, types, tuple(x is not None for x in inputs))
    op = NATIVE_EFFECT if has_effect else NATIVE
    outputs = op(*(as_value(x) for x in inputs if x is not None), spec=spec)
    return outputs if isinstance(result, list) else outputs[0]


def made_by(x: Value, *op_types: str) -> Node | None:
    """The native node that produces `x`, if it has one of these types."""
    maker = x.made_by(NATIVE)
    return maker if maker and maker.attrs["spec"].op_type in op_types else None


def _as_type(result: Any) -> Type:
    if isinstance(result, Value):
        return result.type
    return result if isinstance(result, Type) else TensorType(result)


@dataclass
class RuleTable:
    framework: str
    package: str
    """Every module in it is loaded, to fill the table."""
    rules: dict[Op, Callable[..., Any]] = field(default_factory=dict)

    def __call__(self, *exported: Op) -> Callable[[F], F]:
        """Register the decorated function as the rule for `exported`."""

        def register(rule: F) -> F:
            for op in exported:
                if self.rules.setdefault(op, rule) is not rule:
                    raise GraphFerryError(f"{op.name} already has a rule for {self.framework}")
            return rule

        return register

    def rows(self, rule: Callable[..., Any], op_types: Mapping[Op, str], **fixed: Any) -> None:
        """Export each op by `rule(op_type, *inputs, **attrs, **fixed)`, for its own `op_type`."""
        for op, op_type in op_types.items():
            self(op)(partial(rule, op_type, **fixed))

    def export(self, op: Op, site: Site, inputs: Sequence[Value], attrs: Attrs) -> Any:
        """The result of `op`'s rule or, if it has none, of its decomposition."""
        if (rule := self.rules.get(op)) is None:
            return op.expand(inputs, attrs)
        return rule(*inputs, **attrs, **({"site": site} if _takes_site(rule) else {}))

    def load(self) -> RuleTable:
        import_all(self.package)
        return self


class Translation:
    """One attempt to export a program, which notes each node that stands in the way."""

    def __init__(self, table: RuleTable, program: Program, opset: int = 0) -> None:
        self.table, self.program, self.opset = table.load(), program, opset
        self.blocked: dict[Source, str] = {}

    def apply(self, graph: Graph, only: Collection[Op] | None = None) -> Graph:
        """`graph` in native nodes, `if` and `while`. With `only`, just those ops are replaced."""
        return rewrite(graph, partial(self._rule, only), folds_weights=True)

    def adapted(self, graph: Graph, captures: list[Value]) -> tuple[Graph, list[Value]]:
        """What a rule built and the values that it reads, as the target's opset spells it."""
        return graph, captures

    def require_kernel(self, node: Node) -> None:
        """Raise `MissingKernel` if the target's opset cannot run a native node that a rule made."""

    def _rule(
        self, only: Collection[Op] | None, node: Node, inputs: list[Value]
    ) -> Sequence[Value] | None:
        is_control_flow = node.subgraphs and not (
            node.op in self.table.rules or node.op.decomposition
        )
        stays = is_control_flow or node.op in (NATIVE, NATIVE_EFFECT)
        if stays or (only is not None and node.op not in only):
            return None
        try:
            replacement, captures = self._replacement(node, inputs)
        except InternalError:
            raise
        except (Inexpressible, GraphFerryError) as error:
            if node.op is ops.cast and inputs[0].is_constant:
                # The target cannot hold these weights as they are stored.
                return [ops.constant(node.op.kernel(inputs[0].known, **node.attrs))]
            self.blocked.setdefault(current_builder().source, f"{node.op.name}: {error}")
            return native("", inputs, {}, list(node.outputs))
        results = inline(replacement, captures, partial(self._rule, only))
        for result, old in zip(results, node.outputs, strict=True):
            # What was inferred before is kept, since native nodes infer nothing.
            is_new = not result.is_constant and result not in captures
            if is_new and isinstance(old.type, TensorType) and result.type.__class__ is TensorType:
                if result.dtype != old.dtype:
                    raise TypeError(
                        f"the rule for {node.op.name} gave {result.type} for {old.type}"
                    )
                result.type, result.partial = _better(old.type, result.tensor), old.partial
        return results

    def _replacement(self, node: Node, inputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
        op, types = node.op, tuple(output.type for output in node.outputs)

        def traced(export: Callable[..., Any], wide: Mapping[DType, DType]) -> Any:
            def changed(type: Type) -> Type:
                if isinstance(type, TensorType) and type.dtype in wide:
                    return TensorType(wide[type.dtype], type.shape)
                return type

            def cast(x: Value, type: Type) -> Value:
                return ops.cast(x, type.dtype) if wide and isinstance(type, TensorType) else x

            def build() -> list[Value]:
                attrs = {
                    k: wide.get(v, v) if isinstance(v, np.dtype) else v
                    for k, v in node.attrs.items()
                }
                site = Site(tuple(map(changed, types)), self.opset)
                result = export(site, [cast(x, changed(x.type)) for x in inputs], attrs)
                results = result if isinstance(result, tuple | list) else [result]
                return [cast(as_value(y), type) for y, type in zip(results, types, strict=True)]

            graph, captures = self.adapted(*subgraph(build))
            for made in graph.walk():
                if made.op is NATIVE and made.attrs["spec"].op_type:
                    self.require_kernel(made)
            return graph, captures

        reason = f"{self.table.framework} has no such op"
        for wide in _widenings(op, inputs) if op in self.table.rules else ():
            try:
                return traced(partial(self.table.export, op), wide)
            except Inexpressible as error:
                reason = reason if wide else str(error)
                if not isinstance(error, MissingKernel):
                    break
        if op.decomposition:
            return traced(lambda site, args, attrs: op.expand(args, attrs), {})
        raise Inexpressible(reason)

    def check(self) -> None:
        """Raise if anything was blocked, listing it all with the cuts that would leave it out."""
        if not self.blocked:
            return
        nodes: dict[str, list[str]] = {}
        reasons: dict[str, str] = {}
        for source, reason in self.blocked.items():
            op_type = source.op_type or reason.partition(":")[0]
            nodes.setdefault(op_type, []).append(source.name or op_type)
            reasons.setdefault(op_type, reason)
        advice = [f"{printable(op_type)} needs {reason}" for op_type, reason in reasons.items()]
        needed = counted(len(nodes), "op")
        headline = f"the model needs {needed} that {self.table.framework} cannot express"
        last_resort = "A .ferry file can hold them, and run them on the NumPy core."
        raise refusal(headline, nodes, advice, _ways_round(self.program, self.blocked), last_resort)


def _better(old: TensorType, new: TensorType) -> TensorType:
    if old.shape is None or new.shape is None or len(old.shape) != len(new.shape):
        return new if old.shape is None else old
    return TensorType(
        old.dtype, [b if a is None else a for a, b in zip(old.shape, new.shape, strict=True)]
    )


def _widenings(op: Op, inputs: Sequence[Value]) -> Iterator[dict[DType, DType]]:
    """No change first; then each way to compute `op` in other dtypes with exactly the same result."""
    yield {}
    if op.depends_on_width:
        return
    wraps = op.modular or op.moves
    dtypes = {x.dtype for x in inputs if isinstance(x.type, TensorType)}
    floats = {dtype: FLOAT32 for dtype in dtypes if is_narrow_float(dtype)}
    # A condition has to stay bool, so bools are widened last.
    for with_bools in (False, True):
        for wider in (np.dtype(np.int32), INT64):
            narrow = [d for d in dtypes if is_integer(d) or (with_bools and d == BOOL)]
            fitting = [
                d
                for d in narrow
                if d.itemsize < wider.itemsize or (wraps and d == np.uint64 and wider == INT64)
            ]
            if wide := {**floats, **dict.fromkeys(fitting, wider)}:
                yield wide


def _ways_round(program: Program, sources: Collection[Source]) -> WaysRound:
    """The named tensors on either side of the nodes that came from `sources`."""
    graph = program.graph

    def is_blocked(node: Node) -> bool:
        inner = (other for body in node.subgraphs for other in body.walk())
        return any(each.source in sources for each in (node, *inner))

    return _ways_round_nodes(program, set(filter(is_blocked, graph.nodes)))


def end_refusal(message: str, program: Program, passes: Callable[[Type], bool]) -> GraphFerryError:
    """For an input or output that the target cannot pass, with the nearest tensors that it can."""
    graph = program.graph
    ends = [x for x in (*graph.inputs, *graph.outputs) if not passes(x.type)]
    touching: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for x in (*node.inputs, *node.outputs):
            if not x.is_constant and not passes(x.type):
                touching.setdefault(x, []).append(node)
    blocked = reachable(
        (node for x in ends for node in touching.get(x, ())),
        lambda node: [n for x in (*node.inputs, *node.outputs) for n in touching.pop(x, ())],
    )
    return _ways_round_nodes(program, blocked).attach(GraphFerryError(message))


def _ways_round_nodes(program: Program, blocked: Collection[Node]) -> WaysRound:
    graph = program.graph
    used = {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)}
    # A check that nothing reads is no reason to cut a tensor.
    reads = {n: n.inputs for n in graph.nodes if n in blocked or not used.isdisjoint(n.outputs)}
    names = {value: name for name, value in reversed(list(graph.names.items()))}
    names = {value: name for value, name in names.items() if isinstance(value.type, TensorType)}
    outputs = program.output_values
    return ways_round(reads, lambda x: x.node, blocked, set(graph.inputs), outputs, names.get)
