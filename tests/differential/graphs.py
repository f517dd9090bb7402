"""Random small graphs that are rich in the patterns which rewrites and optimisers look for.

Runtimes may sum in any order and have their own transcendental functions, so a graph tracks which
tensors are still defined to the last bit, and applies a discontinuous op only to those.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

import graphferry as gf
from graphferry import ops
from graphferry.graph import TensorType, Value


class Grade(IntEnum):
    APPROXIMATE = 0
    EXACT = 1
    """Every correct runtime gives the same bits."""
    WHOLE = 2
    """Small whole numbers, whose sums are exact too."""


class Tensor(NamedTuple):
    value: Value
    grade: Grade


class Example(NamedTuple):
    model: gf.Model
    feeds: list[dict]
    recipe: list[str]


def random_example(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = (
        rng.choice([2, 3, 4, 4, 4, 5]),
        rng.choice(["float32"] * 8 + ["float64", "float16"]),
    )
    shape = [
        rng.integers(1, 4) * (30 if rank < 4 else 1),
        *rng.integers(3, 7, rank - 2),
        rng.choice([1, 3, 4, 16]),
    ]
    shape = [int(size) for size in shape]
    open_axes = rng.choice([0, 1, rank - 1])
    declared = [None if axis < open_axes else size for axis, size in enumerate(shape)]
    author = Author(rng, np.dtype(dtype))
    model = gf.trace(lambda x: author.outputs(x), x=TensorType(dtype, declared))
    inputs = [rng.integers(-6, 10, shape), rng.integers(0, 8, shape) > 0]
    if open_axes:
        inputs.append(np.zeros([0, *shape[1:]]))
    return Example(model, [{"x": x.astype(dtype)} for x in inputs], author.recipe)


def weaker(x, value, grade=Grade.EXACT):
    return Tensor(value, min(x.grade, grade))


class Author:
    """Each step takes a channels-last tensor and gives another of the same rank."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype = rng, dtype
        self.recipe, self.seen = [], []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def note(self, *choices):
        """Pick one of the names, and add it to the recipe that a failure shows."""
        self.recipe.append(self.pick(*choices))
        return self.recipe[-1]

    def outputs(self, x):
        y = Tensor(x, Grade.WHOLE)
        if self.rng.random() < 0.4:
            # The shortest way to a tie.
            y = self.layer(y)
            for step in [*[self.arithmetic] * self.rng.integers(1, 3), self.discontinuity]:
                y = step(y)
        for _ in range(self.rng.integers(0 if self.recipe else 1, 4)):
            layer = self.pick(self.layer, self.layer, self.layer, self.pool, self.block)
            steps = [self.pad] * (self.rng.random() < 0.3) + [layer]
            steps += [self.arithmetic] * self.rng.integers(4)
            extras = (self.activation, self.residual, self.layout, self.control_flow)
            steps += [self.pick(*extras) for _ in range(self.rng.integers(3))]
            steps += [self.arithmetic] * (self.rng.random() < 0.3)
            for step in [*steps, self.discontinuity]:
                self.seen.append(y)
                y = step(y)
        others = [x for x in self.seen[1:] if x.value is not y.value and self.rng.random() < 0.08]
        return {f"y{i}": x.value for i, x in enumerate([y, *others])}

    def weights(self, *shape, whole):
        if whole:
            small = self.pick(np.ones(shape), self.rng.integers(-2, 3, shape))
            return small.astype(self.dtype)
        return (self.rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1]))).astype(self.dtype)

    def layer(self, x):
        y, whole = x.value, x.grade is Grade.WHOLE and self.rng.random() < 0.7
        channels, width, count = y.dims[-1], self.pick(1, 3, 4, 16), y.ndim - 2
        kind = self.note("dense", *["conv", "conv", "depthwise", "grouped"] * (count > 0))
        if kind == "dense":
            y = y @ self.weights(channels, width, whole=whole)
        else:
            groups = {"conv": 1, "depthwise": channels, "grouped": 2 - channels % 2}[kind]
            window = [self.pick(1, 2, 3) for _ in range(count)]
            dilation = self.pick(1, 1, 1, 2)
            margins = [(dilation * (size - 1), self.pick(0, 1)) for size in window]
            fits = all((size or 0) >= 5 for size in y.dims[1:-1])
            padding = self.pick("same_upper", "same_lower", margins, *["valid"] * 2 * fits)
            width = groups * self.pick(1, 1, 2) if groups > 1 else width
            w = self.weights(*window, channels // groups, width, whole=whole)
            steps = {"strides": self.pick(1, 1, 2), "dilations": dilation}
            y = ops.conv(y, w, groups=groups, padding=padding, **steps)
        self.recipe.append("whole" if whole else "trained")
        if self.note("bias", "no bias") == "no bias":
            return Tensor(y, Grade.WHOLE if whole else Grade.APPROXIMATE)
        bias = self.rng.integers(-9, 10, width) / 10
        return Tensor(y + bias.astype(self.dtype), Grade.EXACT if whole else Grade.APPROXIMATE)

    def pad(self, x):
        rank = x.value.ndim
        widths = [[0, 0], *self.rng.integers(0, 3, (rank - 2, 2)).tolist(), [0, 0]]
        kind = self.note("pad", "pad", "pad with ones", "pad channels", "pad batch")
        if kind in ("pad channels", "pad batch"):
            widths[-1 if kind == "pad channels" else 0] = [1, 0]
        return Tensor(ops.pad(x.value, widths, int(kind == "pad with ones")), x.grade)

    def pool(self, x):
        y, count = x.value, x.value.ndim - 2
        if not count:
            return x
        kind = self.note("max pool", "average pool", "mean")
        if kind == "mean":
            y = ops.reduce_mean(y, range(1, count + 1), keepdims=True)
            return Tensor(y, Grade.EXACT if x.grade is Grade.WHOLE else Grade.APPROXIMATE)
        fits = all((size or 0) >= 3 for size in y.dims[1:-1])
        padding = self.pick("same_upper", [(1, 1)] * count, *["valid"] * 2 * fits)
        if kind == "max pool":
            return Tensor(ops.max_pool(y, [3] * count, padding=padding), x.grade)
        return Tensor(ops.avg_pool(y, [3] * count, padding=padding), Grade.APPROXIMATE)

    def block(self, x):
        """What the plan has fused steps for."""
        y, width = x.value, x.value.dims[-1]
        if self.note("layer norm", "attention") == "layer norm" or y.ndim == 2:
            scale, offset = (self.weights(width, whole=False) for _ in range(2))
            return Tensor(ops.layer_norm(y, scale, offset, epsilon=0.5), Grade.APPROXIMATE)
        y = ops.tanh(y)
        scores = y @ ops.matrix_transpose(y) * self.pick(0.25, -0.5)
        if self.note("mask", "no mask") == "mask":
            scores = scores + ops.reduce_max(y, -1, keepdims=True)
        return Tensor(ops.softmax(scores) @ y, Grade.APPROXIMATE)

    def operand(self, y, numbers):
        """A constant of one of the shapes that broadcast to that of `y`."""
        sizes = [size or 1 for size in y.dims]
        ones = [1] * (y.ndim - 1)
        shapes = [[], [], sizes[-1:], sizes[-1:], [*ones, sizes[-1]], [*ones, 1], [*sizes[1:-1], 1]]
        return self.rng.choice(numbers, self.pick(*shapes)).astype(self.dtype)

    def arithmetic(self, x):
        y, kind = x.value, self.note("+", "-", "*", "/", "/", "c -", "c *")
        if kind in ("+", "-", "c -"):
            c = self.operand(y, [0.1, 0.3, 0.5, -0.7, 0.9, 1, -2])
            return weaker(x, y + c if kind == "+" else y - c if kind == "-" else c - y)
        if kind == "/":
            return weaker(x, y / self.operand(y, [3, 6, 7, 9, 49, -10, 0.3, 2]))
        c = self.operand(y, [0.1, 0.7, 1 / 3, -0.3, 3, 1.1, 2, 0])
        return weaker(x, y * c if kind == "*" else c * y)

    def activation(self, x):
        y, slope = x.value, self.pick(0.2, 2.0, -0.5, 1.5)
        exact = {
            "relu": lambda: ops.relu(y),
            "relu6": lambda: ops.relu6(y),
            "clip": lambda: ops.clip(y, -1, 2.5),
            "leaky": lambda: ops.leaky_relu(y, slope),
            "max of scaled": lambda: ops.maximum(y, y * slope),
            "max of divided": lambda: ops.maximum(y / slope, y),
            "max of per-channel": lambda: ops.maximum(y * self.operand(y, [0.1, 0.5, 2]), y),
            "abs": lambda: abs(-y),
        }
        near = self.pick(0, 0.008)
        approximate = {
            "sigmoid": lambda: ops.sigmoid(y),
            "swish": lambda: y * ops.sigmoid(y * self.pick(1, 1.702)),
            "gelu": lambda: ops.gelu(y, approximate=self.pick(False, True)),
            "like gelu": lambda: (ops.erf(y * (0.5**0.5 + near)) + 1) * 0.5 * y,
            "like hard-swish": lambda: ops.relu6(y + 3) * (1 / 6 + near) * y,
            "elu": lambda: ops.elu(y),
            "softmax": lambda: ops.softmax(ops.tanh(y)),
        }
        if (kind := self.note(*exact, *exact, *approximate)) in exact:
            return weaker(x, exact[kind]())
        return Tensor(approximate[kind](), Grade.APPROXIMATE)

    def residual(self, x):
        """Joins an earlier tensor of the same shape, or one that broadcasts."""
        y = x.value
        fitting = [z for z in self.seen if z.value.shape == y.shape and None not in y.dims[1:]]
        fitting = [z for z in fitting if "pad batch" not in self.recipe or y.dims[0]]
        peak = Tensor(ops.reduce_max(y, -1, keepdims=True), x.grade)
        other = self.pick(peak, *fitting)
        op = getattr(ops, self.note("add", "add", "subtract", "maximum"))
        operands = self.pick((y, other.value), (other.value, y))
        return weaker(x, op(*operands), other.grade)

    def layout(self, x):
        """Work between two transposes, as in a channels-first model."""
        y, rank = x.value, x.value.ndim
        perm = self.pick([0, rank - 1, *range(1, rank - 1)], self.rng.permutation(rank).tolist())
        y, axis, grade = ops.transpose(y, perm), perm.index(rank - 1), x.grade
        kind = self.note("scale channels", "concat", "slice", "running total", "centre")
        if kind == "scale channels":
            shape = [size if i == axis else 1 for i, size in enumerate(y.dims)]
            c, d, e = (self.rng.choice([0.1, 0.7, 3], shape).astype(self.dtype) for _ in range(3))
            y, grade = (y - c) * d + e, Grade.EXACT
        elif kind == "concat":
            y = ops.concat(y, -y, axis=axis)
        elif kind == "slice":
            y = y[(*[slice(None)] * axis, slice(None, None, -2))]
        elif kind == "running total":
            y = ops.cumsum(y, axis)
            grade = grade if grade is Grade.WHOLE else Grade.APPROXIMATE
        else:
            y = y - ops.reduce_min(y, axis, keepdims=True)
        return weaker(x, ops.transpose(y, np.argsort(perm).tolist()), grade)

    def control_flow(self, x):
        y, kind = x.value, self.note("cond", "loop", "loop on a capture")
        c = self.pick(3, 7, 0.3)
        if kind == "cond":
            is_many = ops.reduce_sum(ops.cast(ops.is_nan(y), "int32")) > self.pick(-1, 0)
            return weaker(x, ops.cond(is_many, lambda: [y / c], lambda: [y * 0.7 + 0.3])[0])
        if kind == "loop":
            return weaker(x, ops.repeat(2, lambda i, z: [z / c + 0.1], [y])[0])
        return weaker(x, ops.repeat(2, lambda i, z: [z * 0.5 + y / c], [y])[0])

    def discontinuity(self, x):
        y, dtype = x.value, self.dtype
        if x.grade is Grade.APPROXIMATE or self.rng.random() < 0.15:
            return x
        magic = 1.5 * 2.0 ** np.finfo(dtype).nmant
        kinds = {
            "floor": lambda: ops.floor(y),
            "ceil": lambda: ops.ceil(y),
            "round": lambda: ops.rint(y),
            "sign": lambda: ops.sign(y),
            "cast": lambda: ops.cast(y, "int32"),
            "equal": lambda: ops.equal(y, ops.rint(y)),
            "compare": lambda: y >= self.pick(0, 1, 2),
            "threshold": lambda: ops.select(y > 1, 2, ops.zero(dtype)),
            "remainder": lambda: ops.floor_mod(y, 1) > 0.5,
            "magic number": lambda: y + magic - magic,
            "small magic number": lambda: (y + magic / 256 + -magic / 256) * 256,
            "quantise": lambda: ops.rint(y / 0.2),
            "argmax": lambda: ops.argmax(y, -1, keepdims=True),
            "gather": lambda: ops.gather(np.arange(5) ** 2, ops.cast(ops.clip(y, 0, 4), "int64")),
            "in a branch": lambda: ops.cond(
                ops.reduce_any(ops.is_nan(y)), lambda: [y], lambda: [ops.floor(y)]
            )[0],
        }
        # The remainder keeps the numbers small, without hiding a step of one.
        whole = ops.cast(kinds[self.note(*kinds)](), "int32")
        return Tensor(ops.cast(ops.floor_mod(whole, 7) - 2, dtype), Grade.WHOLE)
