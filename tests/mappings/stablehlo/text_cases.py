"""The ops and forms of the specification that JAX does not write, in MLIR."""

import numpy as np

from tests.arrays import awkward, floats, ints
from tests.mappings.stablehlo.harness import text_case

X, V = floats(3, 4), floats(4, low=0.5)
ADD = "({ ^bb0(%a: [f32], %b: [f32]): %c = stablehlo.add %a, %b : [f32] stablehlo.return %c : [f32] })"

text_case(
    "older ops",
    """
    %0 = stablehlo.broadcast %x1, sizes = [2] : ([4xf32]) -> [2x4xf32]
    %1 = stablehlo.dot %x0, %x1 : ([3x4xf32], [4xf32]) -> [3xf32]
    %2 = stablehlo.einsum %x0, %0, config = "ab,cb->ca" : ([3x4xf32], [2x4xf32]) -> [2x3xf32]
    %3 = "stablehlo.torch_index_select"(%x0, %x2) {dim = 1, batch_dims = 1}
        : ([3x4xf32], [3x2xi32]) -> [3x2xf32]
    %4 = stablehlo.logistic %x1 : [4xf32]
    %5 = "stablehlo.map"(%x1, %4) ADD {dimensions = array<i64: 0>} : ([4xf32], [4xf32]) -> [4xf32]
    %t = stablehlo.tuple %1, %5 : tuple<[3xf32], [4xf32]>
    %6 = stablehlo.get_tuple_element %t[1] : (tuple<[3xf32], [4xf32]>) -> [4xf32]
    %7 = stablehlo.real %x1 : [4xf32]
    %8 = stablehlo.imag %x1 : [4xf32]
    return %1, %2, %3, %6, %7, %8 : [3xf32], [2x3xf32], [3x2xf32], [4xf32], [4xf32], [4xf32]
    """.replace("ADD", ADD),
    X,
    V,
    ints(3, 2, low=0, high=4),
)
text_case(
    "integer powers",
    "%0 = stablehlo.power %x0, %x1 : [40xi32] return %0 : [40xi32]",
    ints(40, low=-2, high=4),
    ints(40, seed=1),
)
text_case(
    "batch normalisation",
    """
    %y, %m, %v = "stablehlo.batch_norm_training"(%x0, %x1, %x2)
        {epsilon = 0.1 : f32, feature_index = 1}
        : ([3x4x2xf32], [4xf32], [4xf32]) -> ([3x4x2xf32], [4xf32], [4xf32])
    %z = "stablehlo.batch_norm_inference"(%x0, %x1, %x2, %x2, %x1)
        {epsilon = 0.1 : f32, feature_index = 1}
        : ([3x4x2xf32], [4xf32], [4xf32], [4xf32], [4xf32]) -> [3x4x2xf32]
    %a, %b, %c = "stablehlo.batch_norm_grad"(%x0, %x1, %m, %v, %z)
        {epsilon = 0.1 : f32, feature_index = 1}
        : ([3x4x2xf32], [4xf32], [4xf32], [4xf32], [3x4x2xf32]) -> ([3x4x2xf32], [4xf32], [4xf32])
    return %y, %v, %z, %a, %b, %c : [3x4x2xf32], [4xf32], [3x4x2xf32], [3x4x2xf32], [4xf32], [4xf32]
    """,
    floats(3, 4, 2),
    V,
    floats(4),
)
text_case(
    "solvers",
    """
    %u = stablehlo.cholesky %x0, lower = false : [3x3xf32]
    %0 = "stablehlo.triangular_solve"(%u, %x1) {left_side = true, lower = false, unit_diagonal = false,
        transpose_a = #stablehlo<transpose TRANSPOSE>} : ([3x3xf32], [3x4xf32]) -> [3x4xf32]
    return %0 : [3x4xf32]
    """,
    floats(3, 3, low=0, high=1) + np.float32(3 * np.eye(3)),
    X,
)
text_case(
    "reversed window",
    """
    %0 = stablehlo.convolution(%x0, %x1) dim_numbers = [0, b, f]x[o, 0, i]->[f, 0, b],
        window = {pad = [[1, 0]], reverse = [true]} {batch_group_count = 2, feature_group_count = 1}
        : ([5x4x2xf32], [6x3x2xf32]) -> [6x4x2xf32]
    return %0 : [6x4x2xf32]
    """,
    floats(5, 4, 2),
    floats(6, 3, 2),
)
text_case(
    "total order",
    """
    %0 = "stablehlo.sort"(%x0) ({ ^bb0(%a: [f32], %b: [f32]):
        %c = stablehlo.compare GT, %a, %b, TOTALORDER : ([f32], [f32]) -> [i1]
        stablehlo.return %c : [i1] }) {is_stable = true} : ([32xf32]) -> [32xf32]
    %1 = stablehlo.bitcast_convert %0 : ([32xf32]) -> [32xi32]
    return %1 : [32xi32]
    """,
    np.append(awkward(16), -awkward(16)),
)
text_case(
    "comparator without keys",
    """
    %0 = "stablehlo.sort"(%x0) ({ ^bb0(%a: [i32], %b: [i32]):
        %d = stablehlo.subtract %a, %b : [i32]
        %z = stablehlo.constant dense<0> : [i32]
        %c = stablehlo.compare LT, %d, %z : ([i32], [i32]) -> [i1]
        stablehlo.return %c : [i1] }) {dimension = 0, is_stable = true} : ([6x2xi32]) -> [6x2xi32]
    return %0 : [6x2xi32]
    """,
    ints(6, 2),
)
text_case(
    "scatter into two tensors",
    """
    %n = stablehlo.negate %x0 : [3x4xf32]
    %0, %1 = "stablehlo.scatter"(%x0, %n, %x1, %x2, %x2) ({
      ^bb0(%a: [f32], %b: [f32], %c: [f32], %d: [f32]):
        %e = stablehlo.add %b, %c : [f32]
        %f = stablehlo.multiply %a, %d : [f32]
        stablehlo.return %e, %f : [f32], [f32] })
        {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0, 2],
            scatter_dims_to_operand_dims = [1], index_vector_dim = 1>}
        : ([3x4xf32], [3x4xf32], [4xi32], [2x4x2xf32], [2x4x2xf32]) -> ([3x4xf32], [3x4xf32])
    return %0, %1 : [3x4xf32], [3x4xf32]
    """,
    X,
    np.int32([1, 3, 2, 1]),
    floats(2, 4, 2),
)
text_case(
    "index vectors of no elements",
    """
    %0 = "stablehlo.gather"(%x0, %x1) {slice_sizes = array<i64: 1, 3>,
        dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [0],
            index_vector_dim = 1>} : ([3x4xf32], [2x0xi32]) -> [3x2xf32]
    %1 = "stablehlo.scatter"(%x0, %x1, %0) ADD {scatter_dimension_numbers = #stablehlo.scatter<
            update_window_dims = [0], inserted_window_dims = [0], index_vector_dim = 1>}
        : ([3x4xf32], [2x0xi32], [3x2xf32]) -> [3x4xf32]
    return %0, %1 : [3x2xf32], [3x4xf32]
    """.replace("ADD", ADD),
    X,
    ints(2, 0),
)
text_case(
    "if and tokens",
    """
    %t = stablehlo.create_token : !stablehlo.token
    %0, %u = "stablehlo.if"(%x1) ({ stablehlo.return %x0, %t : [4xf32], !stablehlo.token }, {
        %n = stablehlo.negate %x0 : [4xf32]
        %v = stablehlo.after_all %t, %t : !stablehlo.token
        stablehlo.return %n, %v : [4xf32], !stablehlo.token }) : ([i1]) -> ([4xf32], !stablehlo.token)
    %1 = stablehlo.replica_id : [ui32]
    return %0, %1 : [4xf32], [ui32]
    """,
    V,
    np.array(False),
    # TensorFlow crashes on it.
    reference=lambda x, _: (-x, np.uint32(0)),
)
text_case(
    "Philox with a long state",
    """
    %s, %0 = stablehlo.rng_bit_generator %x0, algorithm = PHILOX : ([3xui64]) -> ([3xui64], [11xui32])
    return %s, %0 : [3xui64], [11xui32]
    """,
    np.uint64([9, 2**64 - 1, 4]),
)
text_case(
    "an open size that grows",
    """
    %0 = stablehlo.set_dimension_size %x0, %x1, dim = 0
        : ([4xf32], [i32]) -> tensor<?xf32, #stablehlo.bounds<4>>
    %s = stablehlo.constant dense<[2, 3]> : [2xi32]
    %1 = stablehlo.dynamic_broadcast_in_dim %0, %s, dims = [1]
        : (tensor<?xf32, #stablehlo.bounds<4>>, [2xi32]) -> [?x?xf32]
    return %1 : [?x?xf32]
    """,
    V,
    np.array(1, np.int32),
    reference=lambda x, size: np.full((2, 3), x[0]),
)
