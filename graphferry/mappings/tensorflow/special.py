"""TensorFlow's special functions, guarded arithmetic and fused losses."""

from __future__ import annotations

import math

from graphferry import ops
from graphferry.graph import Value
from graphferry.graph.dtypes import FLOAT64, INT64
from graphferry.mappings import tensorflow_op

tensorflow_op.renames(
    {
        "BesselI0e": ops.bessel_i0e,
        "BesselI1e": ops.bessel_i1e,
        "Betainc": ops.betainc,
        "Digamma": ops.digamma,
        "DivNoNan": ops.divide_no_nan,
        "Erf": ops.erf,
        "Erfc": ops.erfc,
        "Erfinv": ops.erfinv,
        "Igamma": ops.igamma,
        "Igammac": ops.igammac,
        "Lgamma": ops.lgamma,
        "MulNoNan": ops.multiply_no_nan,
        "Polygamma": ops.polygamma,
        "Xdivy": ops.xdivy,
        "Xlog1py": ops.xlog1py,
        "Xlogy": ops.xlogy,
        "Zeta": ops.zeta,
    }
)


@tensorflow_op("ApproximateEqual")
def approximate_equal(x: Value, y: Value, *, tolerance: float) -> Value:
    return abs(x - y) <= tolerance


@tensorflow_op("L2Loss")
def l2_loss(x: Value) -> Value:
    return ops.cast(ops.reduce_sum(ops.square(ops.widened(x))) * 0.5, x.dtype)


@tensorflow_op("Cross")
def cross(a: Value, b: Value) -> Value:
    sizes = ops.integers([ops.size_of(a, -1), ops.size_of(b, -1)])
    ops.check(ops.equal(sizes, 3), message="a cross product needs vectors of 3 elements")
    following, preceding = [1, 2, 0], [2, 0, 1]
    return a[..., following] * b[..., preceding] - a[..., preceding] * b[..., following]


@tensorflow_op("SoftmaxCrossEntropyWithLogits")
def softmax_cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    """The loss of each row, and its gradient."""
    logits = ops.ensure_rank(ops.broadcast_to(logits, ops.shape_of(labels)), 2)
    log_shares, labels = ops.log_softmax(ops.widened(logits)), ops.widened(labels)
    loss, gradient = ops.reduce_sum(labels * -log_shares, 1), ops.exp(log_shares) - labels
    return ops.cast(loss, logits.dtype), ops.cast(gradient, logits.dtype)


@tensorflow_op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_softmax_cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    logits, labels = ops.ensure_rank(logits, 2), ops.cast(ops.ensure_rank(labels, 1), INT64)
    log_shares = ops.log_softmax(ops.widened(logits))
    loss = -ops.gather(log_shares, labels, axis=1, batch_dims=1, wrap=False)
    is_label = ops.equal(labels[:, None], ops.arange(0, ops.size_of(logits, 1), 1))
    gradient = ops.exp(log_shares) - ops.cast(is_label, loss.dtype)
    return ops.cast(loss, logits.dtype), ops.cast(gradient, logits.dtype)


@tensorflow_op("BesselI0")
def bessel_i0(x: Value) -> Value:
    return ops.exp(abs(x)) * ops.bessel_i0e(x)


@tensorflow_op("BesselI1")
def bessel_i1(x: Value) -> Value:
    return ops.exp(abs(x)) * ops.bessel_i1e(x)


@tensorflow_op("Ndtri")
def normal_quantile(p: Value) -> Value:
    """Found in the nearer tail, where `erfinv(2 * p - 1)` would lose a small `p` to rounding."""
    wide = ops.cast(p, FLOAT64)
    tail = ops.minimum(wide, 1 - wide)
    # Newton's method on the logarithm of the tail, which is concave, from beyond the root.
    log_tail = ops.log(tail)
    x = ops.sqrt(-2 * log_tail)
    for _ in range(7):
        log_mass = ops.log(ops.erfc(x * math.sqrt(0.5)) / 2)
        x += (log_mass - log_tail) * ops.exp(log_mass + x * x / 2) * math.sqrt(math.tau)
    x = ops.select(ops.equal(tail, 0), math.inf, ops.select(ops.equal(tail, 0.5), 0, x))
    return ops.cast(ops.select(wide < 0.5, -x, x), p.dtype)
