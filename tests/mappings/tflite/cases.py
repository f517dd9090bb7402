"""For each TFLite operator, a few small models that LiteRT can run."""

import numpy as np
from flatbuffers import flexbuffers

from tests.mappings.tflite.harness import (
    Graph,
    const,
    fed,
    floats,
    ints,
    op,
    out,
    reseed,
    resource,
    state,
    weights,
)

BOOL, INT32, INT64 = (lambda dtype=dtype: out(dtype) for dtype in ("bool", "int32", "int64"))
STRIDES = {"stride_h": 2, "stride_w": 1}
STRIDES_3D = {"stride_d": 1, "stride_h": 2, "stride_w": 3}
RELU6 = {"fused_activation_function": "RELU6"}
TANH = {"fused_activation_function": "TANH"}


def longs(data):
    return const(np.array(data, "int64"))


def bools(*shape):
    return floats(*shape) > 0


def strings(*items):
    return np.array([item.encode() for item in items], object)


def elementwise():
    unary = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX L2_NORMALIZATION NEG RELU
        RELU6 RELU_0_TO_1 RELU_N1_TO_1 SIGN SIN SQUARE TANH ZEROS_LIKE GELU MATRIX_DIAG"""
    yield from (op(name, 8 * floats(2, 3, 4)) for name in unary.split())
    yield from (op(name, floats(5, low=0.1)) for name in ("LOG", "SQRT", "RSQRT"))
    yield op("ROUND", np.arange(-3, 3, 0.5, "float32"))
    yield op("L2_NORMALIZATION", floats(2, 3) * np.float32(1e-8))
    yield op("GELU", floats(5), approximate=True)
    yield op("LEAKY_RELU", floats(5), alpha=1.5)
    yield op("SOFTMAX", floats(2, 5), beta=0.5)
    yield op("FAKE_QUANT", floats(9), min=-0.5, max=0.7, num_bits=4)
    for name in ("ADD", "SUB", "MUL", "DIV"):
        yield op(name, 9 * floats(2, 1, 3), floats(4, 1), **RELU6)
        yield op(name, ints(9), ints(9, low=1), fused_activation_function="RELU_N1_TO_1")
    yield op("DIV", ints(9), ints(9, low=2))
    for name in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
        yield op(name, floats(2, 3), floats(3))
        yield op(name, ints(9), ints(9, low=-5, high=0))
    yield op("ATAN2", floats(5), floats(5))
    yield op("POW", floats(5, low=0.1), floats(5))
    yield op("PRELU", floats(1, 2, 2, 3), weights(1, 1, 3))
    yield op("ADD_N", floats(3), floats(3), floats(3))
    yield op("BITWISE_XOR", ints(5), ints(5))
    yield op("RIGHT_SHIFT", ints(5, low=-99, high=99), ints(5, low=0, high=4))
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield op(name, ints(9, 1, low=0, high=3), ints(3, low=0, high=3), to=BOOL())
    yield op("EQUAL", strings("a", "b"), strings("a", "c"), to=BOOL())
    yield from (op(name, bools(9), bools(9)) for name in ("LOGICAL_AND", "LOGICAL_OR"))
    yield op("LOGICAL_NOT", bools(4))
    yield op("SELECT", bools(3), floats(3, 3), floats(3, 3), to=out())
    yield op("SELECT_V2", bools(3), floats(3, 3), floats(1), to=out())
    yield op("CAST", 9 * floats(5), to=INT32())
    yield op("CAST", ints(5, low=0, high=2), to=BOOL())
    yield op("BITCAST", floats(3), to=out("uint8"))
    numbers = (floats(4) + 1j * floats(4)).astype("complex64")
    yield from (op(name, numbers, to=out()) for name in ("REAL", "IMAG", "COMPLEX_ABS"))
    yield op("BUCKETIZE", floats(9), to=INT32(), boundaries=[-0.5, 0, 0.25])


def layers():
    for padding in ("SAME", "VALID"):
        window = {"padding": padding, **STRIDES}
        dilated = {**window, **RELU6, "dilation_w_factor": 2}
        yield op("CONV_2D", floats(2, 6, 7, 4), weights(6, 3, 2, 4), weights(6), **dilated)
        yield op("CONV_2D", floats(1, 6, 7, 4), floats(6, 3, 2, 2), weights(6), **window)
        image = floats(2, 6, 7, 2)
        yield op("DEPTHWISE_CONV_2D", image, weights(1, 3, 2, 6), weights(6), **dilated)
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
            yield op(name, image, filter_height=3, filter_width=2, **window)
        shape = const([1, 6, 4, 3] if padding == "SAME" else [1, 7, 5, 3])
        inputs = shape, weights(3, 3, 2, 2), floats(1, 3, 4, 2), weights(3)
        yield op("TRANSPOSE_CONV", *inputs, to=out(), **window, **RELU6)
        volume = {"padding": padding, "dilation_d_factor": 2, **STRIDES_3D}
        yield op("CONV_3D", floats(1, 4, 5, 6, 2), weights(2, 3, 2, 2, 3), weights(3), **volume)
    inputs = const([1, 2, 4, 6, 3]), weights(2, 3, 2, 3, 2), floats(1, 2, 2, 2, 2), weights(3)
    yield op("CONV_3D_TRANSPOSE", *inputs, to=out(), **STRIDES_3D)
    yield op("FULLY_CONNECTED", floats(2, 2, 3), weights(4, 6), None)
    yield op("FULLY_CONNECTED", floats(2, 6), weights(4, 3), weights(4), **RELU6)
    yield op("FULLY_CONNECTED", floats(2, 2, 3), floats(4, 3), weights(4), keep_num_dims=True)
    yield op("BATCH_MATMUL", floats(2, 1, 3, 4), floats(3, 5, 3), adj_x=True, adj_y=True)
    norm = {"radius": 1, "bias": 2, "alpha": 0.5, "beta": 0.7}
    yield op("LOCAL_RESPONSE_NORMALIZATION", floats(1, 2, 2, 5), **norm)
    for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        for mode in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
            yield op(name, floats(1, 3, 6, 2), const([5, 4]), **mode)
    yield op("RFFT2D", floats(2, 3, 5), const([4, 4]), to=out("complex64"))


def shapes():
    x = floats(2, 3, 4)
    yield op("RESHAPE", x, const([4, -1]))
    yield op("RESHAPE", x, new_shape=[-1, 2])
    yield op("RESHAPE", floats(1, 1), new_shape=[0])
    yield op("SQUEEZE", floats(1, 2, 1), squeeze_dims=[-1])
    yield op("SQUEEZE", floats(1, 2, 1))
    yield op("EXPAND_DIMS", x, const([-2]))
    yield op("TRANSPOSE", x, const([2, 0, -2]))
    yield op("CONCATENATION", x, floats(2, 1, 4), axis=-2)
    yield op("PACK", x, x, axis=-2, values_count=2)
    yield op("UNPACK", x, to=[out(), out(), out()], num=3, axis=1)
    yield op("SPLIT", const(-1), x, to=[out(), out()], num_splits=2)
    yield op("SPLIT_V", x, const([-1, 1]), const(2), to=[out(), out()], num_splits=2)
    yield op("SLICE", x, const([0, 1, 1]), const([-1, 2, 2]))
    bounds = const([1, -1, 0]), const([2, 0, 3]), const([1, -1, 2])
    yield op("STRIDED_SLICE", x, *bounds, shrink_axis_mask=1, end_mask=2)
    yield op("STRIDED_SLICE", x, *bounds, new_axis_mask=1, ellipsis_mask=2)
    yield op("STRIDED_SLICE", x, const([1]), const([2]), const([1]))
    yield op("STRIDED_SLICE", x, const([1, -2, 1]), const([1, 1, 2]), const([1, 1, 1]), offset=True)
    backwards = const([1, 2, 3]), const([1, -2, -3]), const([1, -1, -1])
    yield op("STRIDED_SLICE", x, *backwards, offset=True, begin_mask=3)
    yield op("TILE", x, const([1, 2, 1]))
    yield op("REVERSE_V2", x, const([1, 2]))
    yield op("REVERSE_SEQUENCE", x, const([2, 4]), seq_dim=2)
    widths = [[0, 1], [2, 0], [1, 1]]
    yield op("PAD", x, const(widths))
    yield op("PADV2", x, longs(widths), floats(1))
    yield from (op("MIRROR_PAD", x, const(widths), mode=m) for m in ("REFLECT", "SYMMETRIC"))
    yield op("SPACE_TO_DEPTH", floats(1, 4, 2, 2), block_size=2)
    yield op("DEPTH_TO_SPACE", floats(1, 2, 1, 8), block_size=2)
    yield op("SPACE_TO_BATCH_ND", x, const([2]), const([[1, 0]]))
    yield op("BATCH_TO_SPACE_ND", x, const([2]), const([[1, 0]]))
    yield op("SHAPE", x, to=INT64(), out_type="INT64")
    yield op("RANK", x, to=INT32())
    yield op("FILL", const([2, 3]), floats(), to=out())
    yield op("RANGE", const(7), const(0), np.int32(-2))
    yield op("BROADCAST_TO", floats(3, 1), const([2, 3, 4]))
    yield op("BROADCAST_ARGS", np.array([3, 1], "int32"), const([2, 1, 4]))
    yield op("MATRIX_SET_DIAG", x, floats(2, 3))
    yield op("DYNAMIC_UPDATE_SLICE", x, floats(1, 2, 2), const([1, 2, -1]))
    yield op("DILATE", floats(2, 3), const([2, 3]), const(np.float32(7)))


def reductions():
    x = floats(2, 3, 4)
    for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
        yield op(name, x, const([0, 2, -1]), keep_dims=True)
        yield op(name, ints(3, 4), np.int32(1))
    yield from (op(name, bools(4, 2), const(1)) for name in ("REDUCE_ANY", "REDUCE_ALL"))
    yield op("ARG_MAX", x, const([1]), to=INT64(), output_type="INT64")
    yield op("ARG_MIN", x, const(-1), to=INT32(), output_type="INT32")
    yield op("CUMSUM", x, const(1), exclusive=True, reverse=True)
    yield op("TOPK_V2", ints(2, 9, low=0, high=4), const(3), to=[INT32(), INT32()])
    yield op("UNIQUE", ints(9, low=0, high=4), to=[INT32(), INT64()], idx_out_type="INT64")
    yield op("SEGMENT_SUM", floats(4, 2), const([0, 0, 1, 2]))
    for name in ("SUM", "PROD", "MAX", "MIN"):
        yield op(f"UNSORTED_SEGMENT_{name}", floats(4, 2), const([2, -1, 0, 2]), const([4]))
    window = longs([2, 2]), longs([1, 2]), longs([2, 1])
    yield op("REDUCE_WINDOW", floats(4, 5), const(np.float32(0)), *window, reduce_function="ADD")


def lookups():
    x = floats(2, 3, 4)
    yield op("GATHER", x, ints(2, 2, low=0, high=4), axis=-1, batch_dims=1)
    yield op("GATHER", const(strings("a", "", "ccc")), ints(4, low=0, high=3))
    yield op("GATHER_ND", x, const([[1, 2], [0, 0]]))
    yield op("SCATTER_ND", const([[1], [1], [0]]), floats(3, 2), const([3, 2]), to=out())
    yield op("ONE_HOT", ints(4, low=-1, high=4), const(3), floats(), floats(), to=out(), axis=0)
    yield op("WHERE", bools(3, 3), to=INT64())
    yield op(
        "SPARSE_TO_DENSE", const([[0, 1], [2, 0]]), const([3, 2]), floats(2), floats(), to=out()
    )
    yield op("EMBEDDING_LOOKUP", ints(3, low=0, high=2), const(x), to=out())
    for combiner in ("SUM", "MEAN", "SQRTN"):
        ids = const([1, 0, 1]), const([[0, 0], [2, 0], [2, 1]]), const([3, 2])
        yield op(
            "EMBEDDING_LOOKUP_SPARSE", *ids, floats(3, low=0.5), x, to=out(), combiner=combiner
        )
    queries = np.array([7, -9, 4, 99], "int32")
    yield op("HASHTABLE_LOOKUP", queries, const([-2, 4, 7]), floats(3, 2), to=[out(), out("uint8")])
    yield op("LSH_PROJECTION", weights(3, 4), ints(5, 2), floats(5), to=INT32(), type="SPARSE")
    yield op("LSH_PROJECTION", weights(3, 4), ints(5), to=INT32(), type="DENSE")
    for every in (False, True):
        grams = {"ngram_size": 3, "max_skip_size": 1, "include_all_ngrams": every}
        yield op("SKIP_GRAM", strings("to be  or\tnot to be "), **grams)


def detections():
    corners = floats(12, 2)
    boxes = np.concatenate([corners, corners + 1], 1)
    limits = const(3), const(np.float32(0.3)), const(np.float32(-0.5))
    yield op("NON_MAX_SUPPRESSION_V4", boxes, floats(12), *limits, to=[INT32(), INT32()])
    soft = floats(12, low=0), *limits, const(np.float32(0))
    yield op("NON_MAX_SUPPRESSION_V5", boxes, *soft, to=[INT32(), out(), INT32()])
    scales = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    common = {"num_classes": 3, "nms_iou_threshold": 0.4, "nms_score_threshold": 0.3, **scales}
    for options in (
        {"max_detections": 4, "max_classes_per_detection": 1, "_output_quantized": True},
        {"max_detections": 3, "max_classes_per_detection": 2},
        {"max_detections": 9, "max_classes_per_detection": 1, "use_regular_nms": True}
        | {"detections_per_class": 2},
    ):
        inputs = floats(1, 30, 4), floats(1, 30, 4, low=0), const(floats(30, 4, low=0.2))
        fields = {"custom_options": flexbuffers.Dumps(common | options)}
        outputs = [out() for _ in range(4)]
        yield op("TFLite_Detection_PostProcess", *inputs, to=outputs, fields=fields)


def lstm_weights(features, coupled=False, peepholes=False, projected=None, make=weights):
    """The 17 weights of a layer of 4 units."""

    def gates(*shape, make=make):
        return [None if coupled else make(*shape), *(make(*shape) for _ in range(3))]

    matrices = [*gates(4, features), *gates(4, projected or 4)]
    projection = [make(projected, 4), weights(projected)] if projected else [None] * 2
    return [
        *matrices,
        *(gates(4)[:3] if peepholes else [None] * 3),
        *gates(4, make=weights),
        *projection,
    ]


def recurrent():
    def cell(features=3):
        return [weights(4, features), weights(4, 4), weights(4), state((2, 4))]

    def states(size=4):
        return [state((2, size)), state((2, 4))]

    yield op("RNN", floats(2, 3), *cell(), **RELU6)
    yield op("UNIDIRECTIONAL_SEQUENCE_RNN", floats(2, 5, 3), *cell(), **TANH)
    yield op("UNIDIRECTIONAL_SEQUENCE_RNN", floats(5, 2, 3), *cell(), time_major=True)
    both = "BIDIRECTIONAL_SEQUENCE_RNN", floats(2, 5, 3)
    yield op(*both, *cell(), *cell(), None, None, None, to=[out(), out()], **TANH)
    sides = floats(5, 2, 3), *cell(), *cell(), floats(5, 2, 3), None, None
    yield op(both[0], *sides, merge_outputs=True, time_major=True, **TANH)
    extra = floats(2, 5, 2), weights(4, 2), weights(4, 2)
    yield op(*both, *cell(), *cell(), *extra, merge_outputs=True, **RELU6)
    sequence, clips = "UNIDIRECTIONAL_SEQUENCE_LSTM", {"cell_clip": 0.4, "proj_clip": 0.6, **TANH}
    yield op(sequence, floats(2, 5, 3), *lstm_weights(3), *states(), **clips)
    yield op(sequence, floats(5, 2, 3), *lstm_weights(3), *states(), time_major=True, **RELU6)
    full = lstm_weights(3, peepholes=True, projected=2)
    yield op(sequence, floats(2, 5, 3), *full, *states(2), *(weights(4) for _ in range(4)), **clips)
    diagonal = lstm_weights(3)
    diagonal[4:8] = [weights(4) for _ in range(4)]
    yield op(
        sequence, floats(2, 5, 3), *diagonal, *states(), diagonal_recurrent_tensors=True, **TANH
    )
    coupled = lstm_weights(3, coupled=True, peepholes=True)
    yield op("LSTM", floats(2, 3), *coupled, *states(), **clips)
    yield op(
        "LSTM", floats(2, 3), *coupled, *states(), None, *(weights(4) for _ in range(3)), **TANH
    )
    basic = floats(2, 3), state((2, 4)), weights(16, 7), weights(16), state((2, 4))
    step = op("LSTM", *basic, to=[out() for _ in range(4)], kernel_type="BASIC", **TANH)
    yield [Graph([step], step.outputs[:2])]
    both = "BIDIRECTIONAL_SEQUENCE_LSTM", floats(2, 5, 3), *lstm_weights(3), *lstm_weights(3)
    for extra in (
        [None] * 9,
        [floats(2, 5, 3), *[None] * 8],
        [floats(2, 5, 2), *(weights(4, 2) for _ in range(8))],
    ):
        yield op(*both, *states(), *states(), *extra, to=[out(), out()], time_major=False, **clips)
    memory = weights(6, 3), weights(6, 4), weights(3), state((2, 24))
    yield op("SVDF", floats(2, 3), *memory, rank=2, **RELU6)


def control_flow():
    x = floats(3)
    branches = [Graph([op(name, x, to=out(shape=[3]))]) for name in ("ABS", "NEG")]
    for flag in (True, False):
        choices = {"then_subgraph_index": 1, "else_subgraph_index": 2}
        yield [Graph([op("IF", np.array([flag]), x, to=out(), **choices)]), *branches]
    case = op("STABLEHLO_CASE", np.int32(7), x, to=out(), branch_subgraph_indices=[1, 2])
    yield [Graph([case]), *branches]
    composite = {"decomposition_subgraph_index": 1, "composite_attributes": flexbuffers.Dumps({})}
    composite = op("STABLEHLO_COMPOSITE", x, **composite)
    composite.options["name"] = "acme.abs"
    yield [Graph([composite]), branches[0]]
    count, grown = fed(np.array([0], "int32")), fed(x)
    test = Graph([op("LESS", count, const([3]), to=BOOL())], inputs=[count, grown])
    steps = [op("ADD", count, const([1])), op("CONCATENATION", grown, grown)]
    body = Graph(steps, [step.outputs[0] for step in steps])
    loop = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    yield [Graph([op("WHILE", count, grown, to=[INT32(), out()], **loop)]), test, body]
    yield accumulator()
    yield vocabulary()


def accumulator():
    """It adds its input to a variable, and gives what the variable held before."""
    handle, before, total = resource(), out(shape=[3]), out(shape=[3])
    declare = op("VAR_HANDLE", to=handle, container="", shared_name="total")
    main = [
        op("CALL_ONCE", to=[], init_subgraph_index=1),
        declare,
        op("READ_VARIABLE", handle, to=before),
        op("ADD", before, floats(3), to=total),
        op("ASSIGN_VARIABLE", handle, total, to=[]),
    ]
    return [
        Graph(main, [before]),
        Graph([declare, op("ASSIGN_VARIABLE", handle, weights(3), to=[])]),
    ]


def vocabulary():
    table = resource()
    declare = op("HASHTABLE", to=table, table_id=3, key_dtype="STRING", value_dtype="INT64")
    fill = op("HASHTABLE_IMPORT", table, const(strings("b", "a")), longs([5, 6]), to=[])
    find = op("HASHTABLE_FIND", table, strings("a", "z", "b"), longs([-1]), to=INT64())
    size = op("HASHTABLE_SIZE", table, to=INT64())
    main = [op("CALL_ONCE", to=[], init_subgraph_index=1), declare, find, size]
    return [Graph(main, [*find.outputs, *size.outputs]), Graph([declare, fill])]


def stablehlo():
    def hlo(name, *inputs, shape=(3, 4), dtype="float32", **options):
        return op(f"STABLEHLO_{name}", *inputs, to=out(dtype, shape=shape), **options)

    x = floats(3, 4)
    for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
        yield hlo(name, x, floats(3, 4))
    for name in ("AND", "SHIFT_LEFT"):
        yield hlo(name, ints(3, 4), ints(3, 4, low=0), dtype="int32")
    edges = {"edge_padding_low": [1, -1], "edge_padding_high": [0, 2], "interior_padding": [1, 0]}
    yield hlo("PAD", x, floats(), shape=(6, 5), **edges)
    rows = longs([[2], [0]])
    axes = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0]}
    yield hlo("GATHER", x, rows, shape=(2, 3), index_vector_dim=1, slice_sizes=[1, 3], **axes)
    add = Graph([hlo("ADD", floats(), floats(), shape=())])
    axes = {"update_window_dims": [1], "inserted_window_dims": [0], "index_vector_dim": 1}
    axes |= {"scatter_dims_to_operand_dims": [0], "update_computation_subgraph_index": 1}
    yield [Graph([hlo("SCATTER", x, rows, floats(2, 4), **axes)]), add]
    window = {"window_dimensions": [2, 2], "window_strides": [1, 2], "padding": [1, 0, 0, 0]}
    window |= {"base_dilations": [1, 1], "window_dilations": [1, 1], "body_subgraph_index": 1}
    yield [Graph([hlo("REDUCE_WINDOW", x, const(np.float32(0)), shape=(3, 2), **window)]), add]
    for algorithm in ("DEFAULT", "THREEFRY"):
        results = [out("uint64", shape=[2]), out("uint32", shape=[2, 3])]
        seed = np.array([1, 2], "uint64")
        yield op("STABLEHLO_RNG_BIT_GENERATOR", seed, to=results, algorithm=algorithm)


FAMILIES = elementwise, layers, shapes, reductions, lookups, detections, recurrent, control_flow
reseed()
CASES = [case for family in (*FAMILIES, stablehlo) for case in family()]
