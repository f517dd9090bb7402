"""Ops of many families that few models hold."""

import numpy as np

from tests.arrays import awkward, floats, ints
from tests.mappings.tensorflow.harness import case, raw, tf

X, TALL = floats(3, 4, 5), floats(2, 5, 3)
PROBABILITIES = [0, 1e-30, 1e-9, 0.02, 0.3, 0.499, 0.5, 0.8, 1 - 1e-6, 1, -0.1, 1.5, np.nan]
SLICE = {"begin": [1, 3], "end": [0, 0], "strides": [1, -2], "end_mask": 1}
LEVELS = {"quantization_min_val": -127, "quantization_max_val": 127}
SCALES, ZEROS = np.float32([0.01, 0.1, 0.02, 0.5]), np.int32([3, 0, -7, 100])


def ranked(op_type, **arguments):
    return raw(op_type, **arguments).using(ranked_only=True)


def least_squares(a, **attrs):
    b = floats(*a.shape[:-1], 2)
    return ranked("MatrixSolveLs", matrix=a, rhs=b, l2_regularizer=0.25, **attrs)


def updated(update):
    def build(x):
        made = [
            tf.compat.v1.Variable(tf.zeros(X.shape), use_resource=is_resource)
            for is_resource in (False, True)
        ]
        results = []
        for variable in made:
            with tf.control_dependencies([variable.assign(x)]):
                results.append(tf.identity(update(variable)))
        return results

    return case("update", build, X).using(static_only=True)


def dequantized(x):
    return tf.raw_ops.UniformDequantize(
        input=tf.bitcast(x, tf.qint8),
        scales=SCALES,
        zero_points=ZEROS,
        Tout=tf.float32,
        quantization_axis=1,
        **LEVELS,
    )


def batched(x):
    offset = x[:1] * 2
    return tf.nondifferentiable_batch_function(1, 8, 10)(lambda rows: rows * rows + offset)(x)


def scattered_list(x):
    items = tf.raw_ops.TensorListScatter(tensor=x, indices=[2, 0, 1], element_shape=[4, 5])
    return tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=[4, 5], element_dtype=x.dtype
    )


def unused_output(x):
    def branch(function):
        return tf.function(function, autograph=False).get_concrete_function(x)

    taken = branch(lambda x: (x + 1, tf.raw_ops.FakeParam(dtype=x.dtype, shape=x.shape)))
    other = branch(lambda x: (x * x, x))
    given = {"cond": tf.reduce_max(x) > 0, "input": [x], "Tout": [x.dtype] * 2}
    return tf.raw_ops.If(**given, then_branch=taken, else_branch=other)[0]


def generated(state):
    variable = tf.raw_ops.VarHandleOp(dtype=state.dtype, shape=[3], shared_name="generator")
    step, states = tf.raw_ops.AssignVariableOp(resource=variable, value=state), []
    for _ in range(3):
        with tf.control_dependencies([step]):
            step = tf.raw_ops.RngReadAndSkip(resource=variable, alg=1, delta=5)
        states.append(step)
    return states


def printed(x):
    with tf.control_dependencies([tf.print("x is", x[0, 0])]):
        return x + 1


CASES = [
    case("PrintV2", printed, X).using(static_only=True),
    case("RngReadAndSkip", generated, np.int64([-2000, 4, 9])),
    least_squares(TALL),
    least_squares(floats(3, 5)),
    least_squares(np.concatenate([TALL, TALL], -1), fast=False),
    ranked(
        "TridiagonalMatMul",
        **{
            name: floats(3, 1, 4, seed=n)
            for n, name in enumerate(["superdiag", "maindiag", "subdiag"])
        },
        rhs=X,
    ),
    ranked("TridiagonalSolve", diagonals=floats(3, 3, 4), rhs=X),
    ranked("BandedTriangularSolve", matrix=floats(3, 2, 4, low=0.5), rhs=X),
    ranked("BandedTriangularSolve", matrix=floats(3, 4, low=0.5), rhs=X, lower=False, adjoint=True),
    raw("BesselI0", x=X * 9),
    raw("BesselI1", x=X * 9),
    raw("Ndtri", x=np.float32(PROBABILITIES)),
    raw("Ndtri", x=np.float64([1e-300, *PROBABILITIES])),
    raw("Reverse", tensor=X, dims=[True, False, True]),
    ranked("UnravelIndex", indices=np.int32([22, 0, 59]), dims=np.int32([3, 4, 5])),
    ranked("UnravelIndex", indices=np.array(7, np.int32), dims=[3, 4]),
    raw("UnravelIndex", indices=np.int32([12]), dims=[3, 4]).using(fails="out of range"),
    raw("TensorStridedSliceUpdate", input=X, value=floats(2, 2, 5), **SLICE),
    raw("ScatterNdNonAliasingAdd", input=X, indices=[[1], [1]], updates=floats(2, 4, 5)),
    updated(lambda variable: variable[1:, ::-2].assign(floats(2, 2, 5))),
    updated(lambda variable: variable.scatter_nd_min([[1], [1]], floats(2, 4, 5))),
    updated(lambda variable: variable.scatter_nd_max([[2], [0]], floats(2, 4, 5))),
    raw("DataFormatDimMap", x=np.arange(-4, 4, dtype=np.int32)),
    raw("DataFormatVecPermute", x=ints(4, 2)).using(static_only=True),
    raw("DataFormatVecPermute", x=ints(2), dst_format="NCWH").using(static_only=True),
    raw(
        "ExtractVolumePatches",
        input=floats(1, 3, 4, 5, 2),
        ksizes=[1, 2, 3, 2, 1],
        strides=[1, 1, 2, 2, 1],
        padding="SAME",
    ),
    raw("SparseMatMul", a=X[0], b=X[1], transpose_a=True, a_is_sparse=True),
    ranked("ApproxTopK", input=X, k=2),
    # Only XLA runs this form.
    ranked("ApproxTopK", input=X[0], k=2, reduction_dimension=0, is_max_k=False).using(
        reference=lambda x: [tf.sort(x, 0)[:2], tf.argsort(x, 0)[:2]]
    ),
    raw("NearestNeighbors", points=X[0], centers=floats(6, 5), k=3),
    ranked("ToBool", input=np.array(-0.5, np.float32)),
    raw("GuaranteeConst", input=awkward(4)),
    raw("Print", input=X, data=[X], first_n=0),
    raw("DeviceIndex", device_names=["GPU", "CPU"]),
    case("BatchFunction", batched, X),
    case("FakeParam", unused_output, X).using(static_only=True),
    case("TensorListScatter", scattered_list, X),
    raw("QuantizeAndDequantizeV3", input=X, input_min=-1.0, input_max=1.5, num_bits=4),
    ranked(
        "UniformQuantize",
        input=X,
        scales=SCALES,
        zero_points=ZEROS,
        Tout=tf.qint8,
        quantization_axis=1,
        **LEVELS,
    ),
    case("UniformDequantize", dequantized, ints(3, 4, 5, dtype=np.int8)).using(ranked_only=True),
]
