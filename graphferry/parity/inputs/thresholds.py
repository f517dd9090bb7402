"""Moving inputs to the values that a model singles out: thresholds, buckets and lookup keys."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, InternalError
from graphferry.graph import Node, Program, TensorType, Value, constant
from graphferry.graph.dtypes import STRING, Array, is_float, is_integer
from graphferry.graph.randomness import seeded
from graphferry.parity.inputs.domains import COMPARISONS, Domain
from graphferry.parity.inputs.inversion import Inversion, Target
from graphferry.parity.inputs.records import with_features
from graphferry.parity.inputs.sampling import beside, offset_noise
from graphferry.parity.inputs.trees import Forest
from graphferry.passes.rounding import PRODUCTS

Random = np.random.Generator
_CLIPPING = {ops.maximum, ops.minimum, ops.clip, ops.fake_quantize}
_ROWS_PER_THRESHOLD = 8
_MOST_SITES = 512
_LARGEST_THRESHOLD = 1e15
"""A bound beyond this only stands for infinity."""


class Aim(enum.Enum):
    KEYS = enum.auto()
    """Whatever is looked up in a table is one of its keys."""
    MOST_KEYS = enum.auto()
    NEAR = enum.auto()
    """On both sides of each threshold, further from it than rounding reaches."""
    AT = enum.auto()
    """On each threshold, and on the floats next to it."""
    MISSING = enum.auto()
    """NaN, where the model has a rule for missing values."""
    NORMALISED = enum.auto()
    """Of unit scale once the model's own scaling has been applied."""


class _Site(NamedTuple):
    """A tensor in which some values matter more than others."""

    value: Value
    target: Callable[..., Target]
    """Takes the contents of `value`, a random generator, and the contents of `reads`."""
    reads: Sequence[Value] = ()


class Thresholds:
    def __init__(self, program: Program, domains: Mapping[Value, Domain]) -> None:
        self._program, self._domains = program, domains
        graph = program.graph
        self._parsers = [node for node in graph.nodes if node.op is ops.parse_example]
        fed = [
            value for name, value in program.input_values.items() if name not in program.defaults
        ]
        features = [values for parser in self._parsers for values in parser.outputs[::2]]
        self._inversion = Inversion(graph, [v for v in fed + features if self._is_free(v)])
        self.rows_wanted = 0
        """About how many rows it takes to be near every threshold."""
        self.has_trees = False
        self._sites: dict[Aim, list[_Site]] = defaultdict(list)
        for node in graph.nodes:
            for aim, site in self._sites_of(node):
                self._sites[aim].append(site)

    def has(self, aim: Aim) -> bool:
        return bool(self._sites[aim])

    def _is_free(self, value: Value) -> bool:
        """Whether an element can change by itself. Those of a mask or a shape go together."""
        domain = self._domains.get(value, Domain())
        is_tied = domain.product or domain.traits - {"whole", "nonzero", "record"}
        return isinstance(value.type, TensorType) and not is_tied

    def _sites_of(self, node: Node) -> Iterator[tuple[Aim, _Site]]:
        op, inversion = node.op, self._inversion
        varying = [value for value in node.inputs if value in inversion.varying]
        if (forest := Forest.of(node)) and forest.x in inversion.reachable:
            self.has_trees = True
            self.rows_wanted += _ROWS_PER_THRESHOLD * int(forest.is_leaf.sum())
            yield Aim.NEAR, _Site(forest.x, partial(forest.target, exactly=False))
            yield Aim.AT, _Site(forest.x, partial(forest.target, exactly=True))
            yield Aim.MISSING, _Site(forest.x, _missing)
        elif op is ops.select and (test := node.inputs[0].node) and test.op is ops.is_nan:
            # An imputer: `select(isnan(x), constant, x)`.
            tested = test.inputs[0]
            if tested in inversion.reachable and varying[1:] == [tested] == [node.inputs[2]]:
                yield Aim.MISSING, _Site(tested, _missing)
        if len(varying) != 1 or (x := varying[0]) not in inversion.reachable:
            return
        fixed = [value for value in node.inputs if value is not x]
        is_index = self._domains.get(x, Domain()).high < np.inf  # compared only to be checked
        is_number = is_float(x.dtype) or (is_integer(x.dtype) and not is_index)
        if op in (ops.searchsorted, ops.find_sorted) and x is node.inputs[1] and fixed[0].rank == 1:
            if is_float(x.dtype):
                yield from self._around(x, fixed, is_list=True)
            else:
                self.rows_wanted += 2 * (fixed[0].dims[0] or 0)
                yield Aim.KEYS, _Site(x, partial(_keys, share=1), fixed)
                for aim in (Aim.MOST_KEYS, Aim.NEAR):
                    yield aim, _Site(x, partial(_keys, share=0.8), fixed)
        elif node.op in COMPARISONS | _CLIPPING and is_number:
            yield from self._around(x, fixed, is_list=False)
        elif node.op in COMPARISONS and x.dtype == STRING:
            yield Aim.NEAR, _Site(x, partial(_keys, share=0.4), fixed)
        elif op in (ops.relu6, ops.thresholded_relu):
            bounds = [0, 6] if op is ops.relu6 else [*node.attrs.values()]
            yield from self._around(x, [constant(bounds, x.dtype)], is_list=True)
        elif op in (*PRODUCTS, ops.einsum) and x in inversion.rescaled and is_float(x.dtype):
            yield Aim.NORMALISED, _Site(x, _normalised)

    def _around(self, x: Value, bounds: list[Value], is_list: bool) -> Iterator[tuple[Aim, _Site]]:
        count = (bounds[0].dims[0] or 1) if is_list else len(bounds)
        self.rows_wanted += _ROWS_PER_THRESHOLD * count
        for aim in (Aim.NEAR, Aim.AT):
            yield aim, _Site(x, partial(_bounds, is_list=is_list, exactly=aim is Aim.AT), bounds)

    def aimed(self, feeds: dict[str, Any], aim: Aim, random: Random) -> dict[str, Any]:
        """`feeds`, with the elements that reach a site of `aim` moved to where it wants them."""
        if not (sites := self._sites[aim]):
            return feeds
        if len(sites) > _MOST_SITES and aim is not Aim.KEYS:
            sites = [sites[i] for i in random.choice(len(sites), _MOST_SITES, replace=False)]
        program = self._program
        given = {**program.defaults, **feeds}
        args = [*(given[name] for name in program.inputs), *program.state.values()]
        wanted = [value for site in sites for value in (site.value, *site.reads)]
        with seeded(0), np.errstate(all="ignore"):
            try:
                data = self._inversion.computed(
                    dict(zip(program.graph.inputs, args, strict=True)), wanted
                )
            except InternalError:
                raise
            except GraphFerryError:
                return feeds  # the sizes do not fit yet, which the search will find as well
            moved = self._moved(sites, data, random)
            self._write_records(moved, data)
        return {name: moved.get(program.input_values[name], x) for name, x in feeds.items()}

    def _moved(
        self, sites: Sequence[_Site], data: Mapping[Value, Any], random: Random
    ) -> dict[Value, Array]:
        """New contents for the sources. Sites that want the same row have equal chances of it."""
        moved: dict[Value, Array] = {}
        claims: dict[Value, Any] = defaultdict(int)
        for site in sites:
            if not all(data[value].size for value in (site.value, *site.reads)):
                continue
            target = site.target(data[site.value], random, *(data[value] for value in site.reads))
            seed = random.integers(2**32)
            for source, (values, mask) in self._inversion.sources_for(
                site.value, target, data
            ).items():
                mask = mask & self._domains.get(source, Domain()).allows(values)
                claims[source] = claims[source] + mask
                # One seed for all the sources of a site, so that it gets the same rows of each.
                rows = (*values.shape[:1], *[1] * (values.ndim - 1))
                wins = np.random.default_rng(seed).random(rows) * claims[source] < 1
                moved[source] = np.where(mask & wins, values, moved.get(source, data[source]))
        return moved

    def _write_records(self, moved: dict[Value, Array], data: Mapping[Value, Any]) -> None:
        """Carry the features in `moved` back to the inputs that hold their records."""
        for parser in self._parsers:
            results = parser.attrs["keys"], parser.outputs[::2], parser.outputs[1::2]
            columns = {
                key: (moved[values], data[counts])
                for key, values, counts in zip(*results, strict=True)
                if values in moved
            }
            if columns and (records := parser.inputs[0]) in self._inversion.reachable:
                # Another parser may have changed the same records already.
                now = self._inversion.computed({**data, **moved}, [records])
                target = Target(
                    with_features(now[records], columns), np.ones(now[records].shape, bool)
                )
                for source, found in self._inversion.sources_for(records, target, now).items():
                    moved[source] = found.values


def _keys(x: Array, random: Random, keys: Array, *, share: float) -> Target:
    """Keys are dealt out in turn, so that a few rows reach as many as they can."""
    chosen = np.resize(random.permutation(keys.ravel()), x.size)
    return Target(
        random.permutation(chosen).reshape(x.shape), np.asarray(random.random(x.shape) < share)
    )


def _bounds(x: Array, random: Random, *bounds: Array, is_list: bool, exactly: bool) -> Target:
    """Values around a list of `bounds` that holds for every element, or around those it meets."""
    if is_list:
        chosen = _keys(x, random, bounds[0], share=1).values
    else:
        shape = np.broadcast_shapes(x.shape, *(each.shape for each in bounds))
        met = np.stack([np.broadcast_to(each, shape).ravel() for each in bounds]).ravel()
        owners = np.tile(
            np.broadcast_to(np.arange(x.size).reshape(x.shape), shape).ravel(), len(bounds)
        )
        order, chosen = random.permutation(met.size), np.empty(x.shape, x.dtype)
        chosen.reshape(-1)[owners[order]] = met[order]
    is_real = abs(chosen.astype(float)) < _LARGEST_THRESHOLD
    return Target(
        beside(chosen, random, exactly), np.asarray(is_real & (random.random(x.shape) < 0.8))
    )


def _missing(x: Array, random: Random) -> Target:
    return Target(
        np.full(x.shape, np.nan).astype(x.dtype), np.asarray(random.random(x.shape) < 0.2)
    )


def _normalised(x: Array, random: Random) -> Target:
    return Target(offset_noise(x.shape, random).astype(x.dtype), np.ones(x.shape, bool))
