import numpy as np
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as raw_xla
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2 as numbers

from tests.arrays import floats, ints
from tests.mappings.tensorflow import harness
from tests.mappings.tensorflow.harness import tf

X, ZERO = floats(4, 5, 6), np.float32(0)
BYTES = {"dtype": np.int8, "low": -128, "high": 128}


def case(name, build, *inputs):
    return harness.case(name, build, *inputs).using(ranked_only=True)


def of_scalars(function, *dtypes):
    specs = [tf.TensorSpec([], dtype) for dtype in dtypes or [tf.float32] * 2]
    return tf.function(lambda *xs: function(*xs), autograph=False).get_concrete_function(*specs)


def dot(a, b, contracting, batch=([], []), **options):
    axes = numbers.DotDimensionNumbers(
        lhs_contracting_dimensions=contracting[0],
        rhs_contracting_dimensions=contracting[1],
        lhs_batch_dimensions=batch[0],
        rhs_batch_dimensions=batch[1],
    )
    return case("XlaDot", lambda a, b: xla.dot_general(a, b, axes, **options), a, b)


def conv(x, w, layouts, padding, strides=(1, 1), gaps=(1, 1), dilations=(1, 1), **options):
    given, kernel, result = ([*map(layout.index, "NCHW")] for layout in layouts.split())
    axes = numbers.ConvolutionDimensionNumbers(
        input_batch_dimension=given[0],
        input_feature_dimension=given[1],
        input_spatial_dimensions=given[2:],
        kernel_output_feature_dimension=kernel[0],
        kernel_input_feature_dimension=kernel[1],
        kernel_spatial_dimensions=kernel[2:],
        output_batch_dimension=result[0],
        output_feature_dimension=result[1],
        output_spatial_dimensions=result[2:],
    )
    geometry = strides, padding, gaps, dilations
    return case("XlaConv", lambda x, w: xla.conv(x, w, *geometry, axes, **options), x, w)


def gather(indices, sizes, **axes):
    axes = numbers.GatherDimensionNumbers(**axes)
    return case("XlaGather", lambda x, at: xla.gather(x, at, axes, sizes), X, indices)


def scatter(indices, updates, combine, **axes):
    axes = numbers.ScatterDimensionNumbers(**axes)
    return case(
        "XlaScatter", lambda *xs: xla.scatter(*xs, of_scalars(combine), axes), X, indices, updates
    )


def argmax(x, places):
    def better(a, i, b, j):
        wins = (a > b) | (tf.equal(a, b) & (i < j))
        return tf.where(wins, a, b), tf.where(wins, i, j)

    reducer = of_scalars(better, *[tf.float32, tf.int32] * 2)
    return xla.variadic_reduce([x, places], [tf.constant(-np.inf), tf.constant(0)], [2, 1], reducer)


def sort(precedes):
    def build(a, b):
        comparator = of_scalars(precedes, tf.int32, tf.int32, tf.float32, tf.float32)
        return xla.variadic_sort([a, b], 1, comparator, is_stable=True)

    return case("XlaVariadicSort", build, ints(4, 5, 6, low=0, high=3), X)


def first_variadic_reduce(x):
    return raw_xla.xla_variadic_reduce([x], [ZERO], [1], of_scalars(lambda a, b: b + a))


def loop(x):
    test, step = (of_scalars(f, tf.float32) for f in (lambda x: x < 9, lambda x: x * 2))
    return xla.while_loop([x], test, step)


def branch(x):
    return raw_xla.xla_if(
        x > 0, [x], *(of_scalars(f, tf.float32) for f in (tf.exp, tf.sin)), [x.dtype]
    )


def select_and_scatter(x, source):
    select, add = of_scalars(tf.greater_equal), of_scalars(tf.add)
    return xla.select_and_scatter(
        x, [1, 3, 2], [1, 2, 2], [(0, 0), (1, 1), (0, 0)], source, ZERO, select, add
    )


def call_module(x):
    import jax
    from jax.experimental import jax2tf

    return jax2tf.convert(lambda x: jax.nn.softmax(x @ x[0].T), with_gradient=False)(x)


IMAGES, PADS = floats(2, 5, 6, 4), [(1, 0), (2, 1)]
CASES = [
    dot(X, floats(6, 3), ([2], [0])),
    dot(X, floats(6, 3, 5), ([2], [0]), ([1], [2]), use_v2=True),
    dot(ints(3, 9, **BYTES), ints(9, 2, **BYTES), ([1], [0]), preferred_element_type=np.int32),
    conv(IMAGES, floats(3, 2, 4, 3), "NHWC HWCN NHWC", PADS, strides=(2, 1)),
    conv(
        IMAGES,
        floats(3, 5, 2, 2),
        "NCHW NCWH WNHC",
        [(-1, 2), (1, 1)],
        gaps=(2, 3),
        dilations=(1, 2),
    ),
    conv(IMAGES, floats(3, 2, 2, 6), "NHWC HWCN NCHW", PADS, feature_group_count=2, use_v2=True),
    conv(IMAGES, floats(3, 2, 4, 6), "NHWC HWCN NHWC", PADS, batch_group_count=2, use_v2=True),
    conv(
        ints(1, 4, 4, 2, **BYTES),
        ints(2, 2, 2, 3, **BYTES),
        "NHWC HWCN NHWC",
        PADS,
        preferred_element_type=np.int32,
    ),
    case("XlaEinsum", lambda a, b: raw_xla.xla_einsum(a, b, "abc,cd->dab"), X, floats(6, 2)),
    case(
        "XlaPad", lambda x, fill: xla.pad(x, fill, [1, -2, 0], [0, 1, -1], [0, 2, 1]), X, floats()
    ),
    case("XlaSlice", lambda x, at: xla.dynamic_slice(x, at, [2, 5, 3]), X, np.int32([-1, 2, 4])),
    case("XlaUpdate", xla.dynamic_update_slice, X, floats(2, 5, 3), np.int32([1, -2, 9])),
    gather(
        ints(3, 2, 7, low=-1, high=7),
        [2, 3, 1],
        offset_dims=[0, 2],
        collapsed_slice_dims=[2],
        start_index_map=[2, 0],
        index_vector_dim=1,
    ),
    gather(
        ints(3, low=0),
        [4, 1, 6],
        offset_dims=[0, 2],
        collapsed_slice_dims=[1],
        start_index_map=[1],
        index_vector_dim=1,
    ),
    gather(
        ints(1, 3, 4, low=0),
        [1, 5, 2],
        offset_dims=[2, 3],
        start_index_map=[2],
        operand_batching_dims=[0],
        start_indices_batching_dims=[2],
        index_vector_dim=0,
    ).using(static_only=True),
    scatter(
        np.int32([[1, 0], [5, 2], [6, 0], [1, 1], [0, 3], [-1, 0]]),
        floats(2, 6, 3),
        tf.add,
        update_window_dims=[0, 2],
        inserted_window_dims=[2],
        scatter_dims_to_operand_dims=[2, 0],
        index_vector_dim=1,
    ),
    scatter(
        np.int32([2]),
        floats(5, 6),
        lambda old, new: new,
        update_window_dims=[0, 1],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
    ),
    case("XlaReduce", lambda x: xla.reduce(x, np.float32(1), [0, 2], of_scalars(tf.maximum)), X),
    case("XlaReduce", first_variadic_reduce, X),
    case("XlaReduce", argmax, np.round(X), np.arange(120, dtype=np.int32).reshape(X.shape)),
    case(
        "XlaReduceWindow",
        lambda x: xla.reduce_window(
            x, ZERO, of_scalars(tf.add), [1, 2, 3], [1, 2, 1], [1, 2, 1], [1, 1, 2], [(0, 0), *PADS]
        ),
        X,
    ),
    case("XlaSelectAndScatter", select_and_scatter, X, floats(4, 3, 3)),
    case("XlaReducePrecision", lambda x: xla.reduce_precision(x, 2, 4), X * 3),
    case("XlaCallModule", call_module, X).using(static_only=True),
    case("XlaSort", xla.sort, X),
    case("XlaSort", xla.key_value_sort, X, ints(4, 5, 6)),
    sort(lambda a, b, c, d: a > b),
    sort(lambda a, b, c, d: (a < b) | (tf.equal(a, b) & (c > d))),
    case("XlaSharding", lambda x: raw_xla.xla_optimization_barrier([xla.sharding(x)]), X),
    case("XlaBroadcast", lambda a, b: raw_xla.xla_broadcast_helper(a, b, [1]), X, floats(5)),
    case("XlaWhile", loop, np.float32(0.7)),
    # TensorFlow no longer runs XlaIf.
    case("XlaIf", branch, np.float32(-0.7)).using(reference=tf.sin),
]
