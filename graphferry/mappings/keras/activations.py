"""Keras's activation functions, and the layers that apply one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.graph import Value
from graphferry.graph.dtypes import BOOL, is_float
from graphferry.mappings import keras_layer
from graphferry.mappings.keras.site import Layer, Masked, Site

Axes = int | Sequence[int]

SOFTMAX_ZEROES = (3, 10)
"""From this version on, the Softmax layer gives zeros for a row that is wholly masked."""


def sparsemax(x: Value, axis: int = -1) -> Value:
    """The nearest point of the simplex. Its threshold is the largest of those that each prefix gives."""
    x = ops.move_axis(x, axis, -1)
    size = ops.size_of(x, -1)
    sums = ops.cumsum(ops.top_k(x, size)[0], axis=-1)
    thresholds = (sums - 1) / ops.cast(ops.arange(1, size + 1, 1), x.dtype)
    return ops.move_axis(ops.relu(x - ops.reduce_max(thresholds, -1, keepdims=True)), -1, axis)


def glu(x: Value, axis: int = -1) -> Value:
    size = ops.size_of(x, axis)
    values, gates = ops.split(x, [size // 2, size - size // 2], axis)
    return values * ops.sigmoid(gates)


_Functions = dict[str, Callable[[Value], Value]]
_FUNCTIONS: _Functions = {
    "linear": lambda x: x,
    "elu": ops.elu,
    "exponential": ops.exp,
    "gelu": ops.gelu,
    "leaky_relu": lambda x: ops.leaky_relu(x, 0.2),
    "log_softmax": ops.log_softmax,
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "relu": ops.relu,
    "relu6": ops.relu6,
    "selu": ops.selu,
    "sigmoid": ops.sigmoid,
    "silu": ops.silu,
    "softmax": ops.softmax,
    "softplus": ops.softplus,
    "softsign": ops.softsign,
    "swish": ops.silu,
    "tanh": ops.tanh,
}
KERAS2_ACTIVATIONS: _Functions = _FUNCTIONS | {
    "hard_sigmoid": lambda x: ops.hard_sigmoid(x, 0.2),
    "log_softmax_v2": ops.log_softmax,
    "softmax_v2": ops.softmax,
    "tfjs>gelu_new": lambda x: ops.gelu(x, approximate=True),
}
KERAS3_ACTIVATIONS: _Functions = _FUNCTIONS | {
    "celu": ops.elu,
    "glu": glu,
    "hard_shrink": lambda x: ops.select(abs(x) > 0.5, x, 0),
    "hard_sigmoid": lambda x: ops.hard_sigmoid(x, 1 / 6),
    "hard_silu": ops.hard_swish,
    "hard_swish": ops.hard_swish,
    "hard_tanh": lambda x: ops.clip(x, -1, 1),
    "log_sigmoid": lambda x: -ops.softplus(-x),
    "soft_shrink": lambda x: x - ops.clip(x, -0.5, 0.5),
    "sparse_plus": lambda x: ops.select(x < 1, ops.square(ops.relu(x + 1)) / 4, x),
    "sparse_sigmoid": lambda x: ops.hard_sigmoid(x, 0.5),
    "sparsemax": sparsemax,
    "squareplus": lambda x: (x + ops.sqrt(ops.square(x) + 4)) / 2,
    "tanh_shrink": lambda x: x - ops.tanh(x),
}
_LIBRARIES = ("keras", "tf_keras", "tensorflow", "builtins")


def activation_name(activation: Any) -> str | None:
    """The name of the function that a config gives, unless it gives a layer or a user's code."""
    match activation:
        case None:
            return "linear"
        case str():
            return activation
        case {"class_name": "function", "config": str(name), "module": str(module)}:
            return name if module.partition(".")[0] in _LIBRARIES else None
    return None


def activate(x: Value, activation: Any, site: Site) -> Value:
    """Apply what a config calls `activation`: a function, or a layer."""
    functions = KERAS3_ACTIVATIONS if site.is_keras3 else KERAS2_ACTIVATIONS
    if (name := activation_name(activation)) in functions:
        return functions[name](x)
    match activation:
        case {"class_name": "PReLU"}:
            return _prelu(x, site.weight("alpha", part="activation"))
        case {"class_name": str(op), "config": dict(config)} if op in _LAYERS:
            if str(activation.get("module", "keras")).partition(".")[0] in _LIBRARIES:
                return site.call(Layer(site.layer.name, op, config, site.version), x)[0].value
    if isinstance(activation, dict):
        name = activation.get("registered_name") or activation.get("class_name")
        name = activation.get("config") if name == "function" else name
    raise GraphFerryError(
        f"its activation {name!r:.80} is custom code, which is never run; "
        "replace the layer with overrides=, as in docs/keras.md"
    )


_LAYERS = ("Activation", "ELU", "LeakyReLU", "ReLU", "Softmax", "ThresholdedReLU")


@keras_layer("Activation")
def activation_layer(x: Value, *, activation: Any, site: Site) -> Masked:
    keeps_integers = activation_name(activation) in ("linear", "relu")
    return site.masked(activate(x if keeps_integers else site.cast(x), activation, site))


@keras_layer("ELU")
def elu(x: Value, *, alpha: float, site: Site) -> Masked:
    return site.masked(ops.elu(x, alpha))


@keras_layer("LeakyReLU")
def leaky_relu(x: Value, *, alpha: float = 0.3, negative_slope: Any = None, site: Site) -> Masked:
    return site.masked(ops.leaky_relu(x, alpha if negative_slope is None else negative_slope))


@keras_layer("ThresholdedReLU")
def thresholded_relu(x: Value, *, theta: float, site: Site) -> Masked:
    return site.masked(ops.thresholded_relu(x, theta))


def general_relu(
    x: Value, negative_slope: float = 0, max_value: float | None = None, threshold: float = 0
) -> Value:
    if negative_slope and max_value is None and not threshold:
        return ops.leaky_relu(x, negative_slope)
    if threshold:
        y = ops.thresholded_relu(x, threshold)
        y = y if max_value is None else ops.clip(y, 0, max_value)
    elif max_value is None:
        y = ops.relu(x)
    else:
        y = ops.relu6(x) if max_value == 6 else ops.clip(x, 0, max_value)
    return y - negative_slope * ops.relu(threshold - x) if negative_slope else y


@keras_layer("ReLU")
def relu(
    x: Value, *, max_value: Any = None, negative_slope: Any = 0, threshold: Any = 0, site: Site
) -> Masked:
    slope, most, threshold = map(_number, (negative_slope, max_value, threshold))
    return site.masked(general_relu(x, slope, most, threshold))


def _number(setting: Any) -> Any:
    """Keras 2 keeps some settings as arrays, and early versions write those as a dict."""
    setting = setting.get("value", setting) if isinstance(setting, dict) else setting
    setting = setting.tolist() if hasattr(setting, "tolist") else setting
    if not isinstance(setting, int | float | None):
        raise GraphFerryError(f"the setting {setting!r:.60} is not a number")
    return setting


def _prelu(x: Value, alpha: Value) -> Value:
    return ops.select(x > 0, x, x * alpha)


@keras_layer("PReLU", ignores=["shared_axes"])  # The shape of the weight shows them.
def prelu(x: Value, *, site: Site) -> Masked:
    return site.masked(_prelu(x, site.weight("alpha")))


def masked_softmax(x: Value, mask: Value | None, axes: Axes, zeroes: bool) -> Value:
    """A row that is wholly masked is uniform, unless it `zeroes` what is masked."""
    if mask is not None:
        mask = mask > 0.5 if is_float(mask.dtype) else ops.cast(mask, BOOL)
        x = ops.select(mask, x, hidden_score(x))
    if len(axes := [axes] if isinstance(axes, int) else axes) == 1:
        y = ops.softmax(x, axes[0])
    else:
        y = ops.exp(x - ops.reduce_logsumexp(x, axes, keepdims=True))
    return ops.select(mask, y, 0) if mask is not None and zeroes else y


def hidden_score(x: Value) -> float:
    return -3e4 if x.dtype == "float16" else -1e9


@keras_layer("Softmax", ignores=["robust_masking"])  # It changes only the rounding.
def softmax(x: Value, mask: Value | None = None, *, axis: Axes = -1, site: Site) -> Masked:
    mask = site.mask if mask is None and site.version >= (2, 4) else mask
    return site.masked(masked_softmax(x, mask, axis, site.version >= SOFTMAX_ZEROES))
