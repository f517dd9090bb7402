import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphferry as gf
from graphferry import ops
from graphferry.graph import Kind

NAN, INF = np.nan, np.inf


def f32(data):
    return np.array(data, np.float32)


def traced(op, x, shape, **attrs):
    return gf.trace(lambda x: op(x, **attrs), x=gf.TensorType(x.dtype, shape))


def assert_gives(op, x, expected, **attrs):
    """On arrays, and in graphs that know the shape, only the rank, or neither."""
    assert_array_equal(op(x, **attrs), expected, strict=True)
    for shape in (x.shape, [None] * x.ndim, None):
        assert_array_equal(traced(op, x, shape, **attrs)(x), expected, strict=True)


@pytest.mark.parametrize(
    ("x", "attrs", "expected"),
    [
        ([1, 0, 0, 4], {}, 2),
        ([[0, 1.5], [2.5, 3.5]], {}, 3),
        ([[0, 1.5], [2.5, 3.5]], {"axes": 1}, [1, 2]),
        ([[0, 1.5], [2.5, 3.5]], {"axes": [-1, 1], "keepdims": True}, [[1], [2]]),
        ([[0, 1.5], [2.5, 3.5]], {"axes": []}, [[0, 1], [1, 1]]),
        ([[0, 1.5], [2.5, 3.5]], {"axes": [2**31 - 1]}, 3),
        ([NAN, -0.0, 0, 1], {}, 2),
        ([INF, 1e-300], {}, 2),
        (np.ones((1, 0, 2)), {"axes": 1}, [[0, 0]]),
        (np.ones((1, 0, 2)), {"axes": 0}, np.ones((0, 2))),
        (np.ones(300, np.int8), {}, 300),
        ([True, False, True], {}, 2),
        (np.array([b"", b"0"], object), {}, 1),
        (5, {"axes": 0}, 1),
    ],
)
def test_count_nonzero(x, attrs, expected):
    x, expected = np.array(x), np.array(expected, np.int64)
    if x.ndim:
        assert_gives(ops.count_nonzero, x, expected, **attrs)
    assert_array_equal(ops.count_nonzero(x, **attrs), expected, strict=True)


@pytest.mark.parametrize(
    ("x", "axes", "expected"),
    [
        ([1, 2, 3, 1], None, [0, 0, 1, 0]),
        ([1, 2, 3, 1], -1, [0, 0, 1, 0]),
        ([0, 0, 0, 2, 2, 0], None, [0, 0, 0, 1, 0, 0]),
        ([[1, 0, 2], [2, 3, 1]], 0, [[0, 0, 1], [1, 1, 0]]),
        ([[1, 2, 3, 1]], 0, [[1, 1, 1, 1]]),
        ([[1, 2, 3, 1]], 1, [[0, 0, 1, 0]]),
        ([[1, 2, 3, 1]], (0, 1), [[0, 0, 1, 0]]),
        ([1, 2], [], [1, 1]),
        (np.asfortranarray([[0, 1], [1, 0]]), None, [[0, 1], [0, 0]]),
        ([INF, NAN, NAN], None, [0, 1, 0]),
        ([-INF, -INF], None, [1, 0]),
        ([False, True, True], None, [0, 1, 0]),
        (7.0, None, True),
        (np.ones((2, 0)), 1, np.ones((2, 0))),
    ],
)
def test_ismax(x, axes, expected):
    assert_gives(ops.ismax, np.asarray(x), np.array(expected, bool), axes=axes)


@pytest.mark.parametrize(
    ("x", "axes", "expected"),
    [
        (f32([-1, -2, -3, -4]), None, 1),
        (f32([[-3, 2], [1, -5]]), 0, [1, 2]),
        (f32([[-3, 2], [1, -5]]), 1, [2, 1]),
        (f32([-3, 2]), [], [3, 2]),
        (f32([1, NAN]), None, NAN),
        (np.float16([INF, -INF]), None, INF),
        (f32([]), None, INF),
        (np.int8([]), None, 127),
        (np.int8([3, -128]), None, -128),
        (np.uint8([200, 255]), None, 200),
    ],
)
def test_amin(x, axes, expected):
    assert_gives(ops.amin, x, np.array(expected, x.dtype), axes=axes)


@pytest.mark.parametrize("seed", range(20))
def test_reductions_agree_with_numpy_on_random_ties(seed):
    rng = np.random.default_rng(seed)
    x = f32(rng.integers(-2, 3, rng.integers(1, 4, 3)))
    axes = tuple(sorted(rng.choice(3, rng.integers(1, 4), replace=False).tolist()))
    assert_array_equal(ops.count_nonzero(x, axes), np.count_nonzero(x, axes))
    assert_array_equal(ops.amin(x, axes, keepdims=True), np.abs(x).min(axes, keepdims=True))
    last = range(-len(axes), 0)
    slices, marks = (np.moveaxis(a, axes, last) for a in (x, ops.ismax(x, axes)))
    rows = slices.reshape(-1, np.prod(slices.shape[-len(axes) :]))
    assert_array_equal(marks.reshape(rows.shape), np.eye(rows.shape[1])[rows.argmax(1)])


def test_bool_not():
    assert_gives(ops.bool_not, np.array([True, False]), np.array([False, True]))
    x = np.zeros((3, 5000), bool)
    assert ops.bool_not(x, out=x) is x and x.all()


def test_out_receives_the_result():
    x, smallest = f32([1, -2, 3, 1]), np.zeros((), np.float32)
    assert ops.amin(x, out=smallest) is smallest and smallest == 1
    assert ops.ismax(x, out=x) is x
    assert_array_equal(x, [0, 0, 1, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.bool_not(f32([1])), "x must be bool, got float32"),
        (lambda: ops.bool_not([True], out=f32([1])), "out must be bool"),
        (lambda: ops.amin(f32([1]), out=np.zeros(())), "out must be float32"),
        (lambda: ops.amin([True]), "expected integer or float"),
        (lambda: ops.amin([1], axes=1), "axis 1 is out of range"),
        (lambda: ops.ismax([1], axes=-2), "axis -2 is out of range"),
        (lambda: ops.count_nonzero(1, axes=1), "axis 1 is out of range"),
        (lambda: ops.encode_threshold([1, 2]), "expected float"),
        (lambda: ops.encode_threshold(f32([1]), boundary=-1), "boundary"),
        (lambda: ops.encode_threshold(np.float16([1]), 1e-9), "above zero"),
        *[
            (lambda t=t: ops.encode_threshold(np.ones(2), t), "finite and above zero")
            for t in (0, -1, NAN, INF, 1e-60, 1e60)
        ],
    ],
)
def test_refusals(call, message):
    with pytest.raises(gf.GraphFerryError, match=message):
        call()


ONE = 1065353216


@pytest.mark.parametrize(
    ("x", "attrs", "residual", "message"),
    [
        ([1.5, 2.5, -3.5], {"threshold": 0.5}, [1, 2, -3], [3, 3, 1056964608, 0, 1, 2, -3]),
        ([1] * 6, {"threshold": 1, "boundary": 3}, [0, 0, 0, 1, 1, 1], [3, 6, ONE, 0, 1, 2, 3]),
        (
            [1, 2, 0, 0, -1, -1],
            {},
            [0.999, 1.999, 0, 0, -0.999, -0.999],
            [4, 6, 981668463, 0, 1, 2, -5, -6],
        ),
        ([0, 5, 0], {"threshold": 1}, [0, 5, 0], [0, 3, ONE, 0]),
        ([5, 5], {"threshold": 1, "boundary": 1}, [5, 5], [0, 2, ONE, 0]),
        ([], {"threshold": 1}, [], [0, 0, ONE, 0]),
        ([NAN, INF, -INF], {"threshold": 1}, [NAN, INF, -INF], [2, 3, ONE, 0, 2, -3]),
        (np.array([[0, 0], [2, -2]]).T, {"threshold": 1}, [[0, 1], [0, -1]], [2, 4, ONE, 0, 2, -4]),
    ],
)
def test_encode_threshold(x, attrs, residual, message):
    x = f32(x)
    model = gf.trace(
        lambda x: dict(zip("rm", ops.encode_threshold(x, **attrs), strict=True)),
        x=gf.TensorType("float32"),
    )
    for left, sent in (ops.encode_threshold(x, **attrs), model(x)):
        assert_allclose(left, f32(residual), rtol=1e-7, strict=True)
        assert_array_equal(sent, np.int32(message), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("seed", range(5))
def test_residual_plus_decoded_is_the_original(dtype, seed):
    rng = np.random.default_rng(seed)
    # Quarters of this size are exact in every dtype.
    x = ops.cast(rng.integers(-20, 20, (7, 9)) / 4, dtype)
    boundary = int(rng.integers(2, 70))
    residual, message = ops.encode_threshold(x, 1.25, boundary)
    assert_array_equal(np.abs(message[4:]) - 1, np.flatnonzero(np.abs(x) >= 1.25)[:boundary])
    assert_array_equal(ops.decode_threshold(residual, message), x, strict=True)


def test_coding_is_in_place_only_on_request():
    x, target = f32([1.5, 2.5, -3.5]), f32([0, 0, 0])
    _, message = ops.encode_threshold(x, 0.5)
    ops.decode_threshold(target, message)
    assert x[0] == 1.5 and not target.any()
    assert ops.encode_threshold(x, 0.5, out=x)[0] is x
    for _ in range(2):
        ops.decode_threshold(target, message, out=target)
    assert_array_equal([x, target], [[1, 2, -3], [1, 1, -1]])


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ([0, 3, ONE], "4 words"),
        ([2, 4, ONE, 0, 1, 2], "for 4 elements"),
        ([2, 3, ONE, 1, 1, 2], "format 1"),
        ([3, 3, ONE, 0, 1, 2], "declares 3"),
        ([2, 3, ONE, 0, 1, 0], "entry 0"),
        ([2, 3, ONE, 0, 1, -4], "entry -4"),
        ([2, 3, ONE, 0, 1, -(2**31)], "out of range"),
        ([2, 3, -1, 0, 1, 2], "finite"),
    ],
)
def test_a_bad_message_leaves_the_target_alone(message, problem):
    target = f32([0, 0, 0])
    with pytest.raises(gf.GraphFerryError, match=problem):
        ops.decode_threshold(target, np.int32(message), out=target)
    assert not target.any()


def test_amin_shares_its_gradient_among_ties():
    x = f32([2, -1, 1, 3])
    assert_array_equal(gf.grad(traced(ops.amin, x, [None]))(x), [0, -0.5, 0.5, 0])
    x = f32([[2, -1], [0, 3]])
    for keepdims in (False, True):
        model = traced(ops.amin, x, None, axes=1, keepdims=keepdims)
        assert_array_equal(gf.grad(model)(x), [[0, -1], [0, 0]])


@pytest.mark.parametrize(
    ("op", "x"),
    [(ops.count_nonzero, f32([1, 2])), (ops.ismax, f32([1, 2])), (ops.bool_not, np.ones(2, bool))],
)
def test_counts_and_masks_have_zero_gradients(op, x):
    gradient = gf.grad(traced(op, x, [None]), wrt=["x"])(x)
    assert_array_equal(gradient, np.zeros_like(x), strict=True)


@pytest.mark.parametrize(
    "use",
    [lambda residual, _: residual, lambda _, message: message, ops.decode_threshold],
)
def test_encode_threshold_says_that_it_has_no_gradient(use):
    model = gf.trace(lambda x: use(*ops.encode_threshold(x)), x=gf.TensorType("float32", [3]))
    with pytest.raises(gf.GraphFerryError, match="encode_threshold has no gradient"):
        gf.grad(model)


@pytest.mark.parametrize(
    ("op", "name", "kind", "number"),
    [
        (ops.count_nonzero, "countNonZero", Kind.REDUCE_LONG, 0),
        (ops.ismax, "ismax", Kind.CUSTOM, None),
        (ops.amin, "amin", Kind.REDUCE_SAME, 6),
        (ops.bool_not, "bool_not", Kind.TRANSFORM_BOOL, 7),
        (ops.encode_threshold, "encode_threshold", Kind.CUSTOM, None),
    ],
)
def test_identity_and_foreign_names(op, name, kind, number):
    assert (op.name, op.kind, op.number) == (name, kind, number)
    assert gf.mappings.find_op(name) is op
    with pytest.raises(gf.NoOpNameFoundException, match=name):
        gf.mappings.onnx_name(name)
    if op is ops.count_nonzero:
        assert gf.mappings.tensorflow_name(name) == "count_nonzero"
        assert gf.mappings.from_tensorflow("count_nonzero") is op
    else:
        with pytest.raises(gf.NoOpNameFoundException, match=name):
            gf.mappings.tensorflow_name(name)


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 3), {}), (None, {}), ((None, 3), {"axis": 1, "keepdims": True}), ((2, 3), {"axis": []})],
)
def test_tensorflow_count_nonzero_is_recognised_by_structure(dtype, shape, options):
    import tensorflow as tf

    x = np.array([[0, 1, 2], [0, 0, 3]]).astype(dtype)
    with tf.Graph().as_default() as graph:
        fed = tf.compat.v1.placeholder(dtype, shape, "x")
        tf.identity(tf.math.count_nonzero(fed, name="anything", **options), "y")
    model = gf.load(graph.as_graph_def(), outputs=["y"])
    assert [node.op for node in model.program.graph.nodes] == [ops.count_nonzero]
    assert_array_equal(model(x), tf.math.count_nonzero(x, **options).numpy(), strict=True)
