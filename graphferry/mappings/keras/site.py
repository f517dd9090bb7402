"""What a mapping knows of a Keras layer, and of one call of it, whatever file they came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from graphferry import ops
from graphferry.errors import GraphFerryError, counted
from graphferry.graph import Value, constant
from graphferry.graph.dtypes import FLOAT32, Array, DType, as_dtype, is_float
from graphferry.graph.types import Dim, compatible

MODELS = ("Sequential", "Functional", "Model")

KEEPS_DTYPE = {"Embedding", "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"}
"""The layers whose float inputs are not cast to the dtype in which they compute."""

FOR_TRAINING = ("_initializer", "_regularizer", "_constraint")
"""How the config keys end that play no part in inference."""

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def leaves(item: Any) -> Iterator[Any]:
    """What nested lists and dicts hold, in Keras's order."""
    if isinstance(item, dict):
        item = [item[key] for key in sorted(item)]
    if isinstance(item, list | tuple):
        for part in item:
            yield from leaves(part)
    else:
        yield item


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, dict):
        return {key: map_leaves(function, part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return type(item)(map_leaves(function, part) for part in item)
    if isinstance(item, slice):
        return slice(*map(function, (item.start, item.stop, item.step)))
    return function(item)


@dataclass(eq=False)
class Layer:
    name: str
    """After the names of the layers around it, as in "backbone/conv1"."""
    op: str
    """Its key in the table: a class name, "ops.Name", or a custom class's registered name."""
    config: dict[str, Any]
    """Decoded: it holds tuples, slices and arrays where Keras had them."""
    version: tuple[int, ...]
    """Of the Keras that saved it."""
    record: Mapping[str, Any] = field(default_factory=dict)
    """Its whole entry in the file, with "module", "build_config" and "inbound_nodes"."""
    children: dict[str, list[Layer]] = field(default_factory=dict)
    """The layers that its config holds, by the attribute that Keras keeps them in."""
    weights: dict[str, Array] = field(default_factory=dict)
    """By position, as "0". A `.keras` file also has "query_dense/0", for a part with no config."""
    assets: dict[str, bytes] = field(default_factory=dict)
    """Its files, such as "vocabulary.txt"."""
    constants: dict[str, Value] = field(default_factory=dict)
    """The weights that have been read, so that all calls of the layer share them."""

    def walk(self) -> Iterator[Layer]:
        """Itself, and all the layers inside it."""
        yield self
        for layers in self.children.values():
            for layer in layers:
                yield from layer.walk()

    @property
    def policy(self) -> str:
        """The name of its dtype policy, such as "mixed_float16" or "int8_from_float32"."""
        policy = self.config.get("dtype") or "float32"
        if isinstance(policy, dict) and isinstance(inner := policy.get("config"), dict):
            quantized = f"{inner.get('mode')}_from_{inner.get('source_name')}"
            policy = quantized if "mode" in inner else inner.get("name")
        if not isinstance(policy, str):
            raise GraphFerryError(f"the dtype policy {self.config['dtype']!r:.80} is not supported")
        return policy

    def constant(self, key: str, name: str) -> Value:
        if key not in self.constants:
            self.constants[key] = constant(self.weights[key], name=f"{self.name}/{name}")
        return self.constants[key]


@dataclass(frozen=True)
class Masked:
    """A tensor with its mask. A mapping that returns a bare tensor drops the mask."""

    value: Value
    mask: Value | None


class Caller(Protocol):
    """What the importer does for a mapping."""

    def call(self, layer: Layer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Masked]:
        """The outputs of a layer. Any tensor among the arguments may be `Masked`."""

    def read_state(self, name: str, initial: Array) -> Value:
        """A variable that keeps its value from one run to the next."""

    def write_state(self, name: str, value: Value) -> None: ...


@dataclass
class Site:
    """One call of a layer."""

    layer: Layer
    caller: Caller
    masks: list[Value | None]
    """Of each tensor in the first argument, or as the call's `mask` gives them."""
    argument_masks: dict[int | str, Value | None]
    """Of each argument that is one tensor, by its position or keyword."""
    receives_mask: bool
    """Keras 3 gives a call of several tensor arguments no `mask`, unless the model names one."""
    is_training: bool
    """Whether the model calls the layer with `training=True`, which holds in inference too."""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """The keyword arguments of the call, apart from the config."""
    taken: set[str] = field(default_factory=set)
    """The keys of the weights that the mapping has read. It must read them all."""
    stripped: list[Value] = field(default_factory=list)
    """The inputs that lose their masks by this call."""
    _counts: Counter[str] = field(default_factory=Counter)

    @property
    def version(self) -> tuple[int, ...]:
        return self.layer.version

    @property
    def is_keras3(self) -> bool:
        return self.layer.version >= (3,)

    @property
    def dtype(self) -> DType:
        """The float dtype in which the layer computes."""
        name = self.layer.policy.rpartition("_")[2]
        return as_dtype(name) if name in _FLOATS else FLOAT32

    @property
    def mask(self) -> Value | None:
        return self.masks[0] if self.masks else None

    def mask_of(self, position: int, keyword: str) -> Value | None:
        return self.argument_masks.get(position, self.argument_masks.get(keyword))

    def masked(self, y: Value) -> Masked:
        """`y` with the mask of the input."""
        return Masked(y, self.mask)

    def cast(self, x: Value) -> Value:
        return ops.cast(x, self.dtype)

    def stored(self, name: str, shape: Sequence[Dim] | None = None, part: str = "") -> Value:
        """The next weight of the layer or of its `part`, as stored. It is given `name`."""
        weights = self.layer.weights
        prefix = f"{part}/" if part and f"{part}/0" in weights else ""
        if (key := f"{prefix}{self._counts[prefix]}") not in weights:
            count = counted(len(weights), "weight")
            raise GraphFerryError(f"its weight {name!r} is missing: the file has {count} for it")
        self._counts[prefix] += 1
        self.taken.add(key)
        if shape is not None and not compatible(found := weights[key].shape, tuple(shape)):
            raise GraphFerryError(
                f"its weight {name!r} has the shape {list(found)}, "
                f"but its config and input call for {list(shape)}"
            )
        return self.layer.constant(key, f"{part}/{name}".lstrip("/"))

    def weight(self, name: str, shape: Sequence[Dim] | None = None, part: str = "") -> Value:
        """As `stored`, in the dtype in which the layer computes."""
        if not is_float((weight := self.stored(name, shape, part)).dtype):
            raise GraphFerryError(f"its weight {name!r} is {weight.dtype}, and not a float")
        return self.cast(weight)

    def child(self, attribute: str) -> Layer:
        if len(layers := self.layer.children.get(attribute, [])) != 1:
            raise GraphFerryError(f"its config has no {attribute!r}")
        return layers[0]

    def call(self, layer: Layer, *args: Any, **kwargs: Any) -> list[Masked]:
        """The outputs of a layer or model inside this one."""
        return self.caller.call(layer, args, {"training": self.is_training, **kwargs})

    def refuse_training(self, *rates: float) -> None:
        """For a layer that is random in training, unless all the `rates` given are zero."""
        if self.is_training and (any(rates) or not rates):
            raise GraphFerryError("it is called with training=True, and so is random in inference")
