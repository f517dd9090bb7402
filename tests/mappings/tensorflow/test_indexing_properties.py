"""Random shapes, dtypes and attributes, for the families where converters tend to go wrong."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.arrays import awkward, floats, ints
from tests.mappings.tensorflow.harness import const, raw, tf
from tests.refusals import NEEDS_RANK, refused

SIGNED = [np.int8, np.int16, np.int32, np.int64]
UNSIGNED = [np.uint8, np.uint16, np.uint32, np.uint64]
SHAPES = array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4)
FILLED_SHAPES = array_shapes(min_dims=1, max_dims=4, max_side=4)
INDEX_DTYPES = st.sampled_from([np.int32, np.int64])


def seeded(test):
    repeatable = settings(derandomize=True, deadline=None, max_examples=40, database=None)
    return repeatable(given(st.data())(test))


def check_or_refuse(case):
    """Agree with TensorFlow on the result, or on there being none."""
    try:
        case.expected()
    except (tf.errors.OpError, ValueError) as error:
        # After a ValueError, TensorFlow builds the graph only if it cannot see the fault.
        shapes = "unknown rank" if isinstance(error, ValueError) else "unknown sizes"
        with refused("."):
            case.load(shapes).run(case.feeds)
    else:
        case.check()


def tensor(data, shape):
    makers = [
        awkward,
        ints,
        lambda *shape: floats(*shape, dtype=np.float64),
        lambda *shape: ints(*shape, dtype=np.uint8, low=0),
    ]
    return data.draw(st.sampled_from(makers))(*shape)


def integers(data, shape, low, high, dtype=np.int32):
    return data.draw(arrays(dtype, shape, elements=st.integers(low, high), fill=st.nothing()))


def fed_or_stored(data, array):
    return array if data.draw(st.booleans()) else const(array)


@seeded
def test_strided_slice(data):
    x, dtype = tensor(data, data.draw(SHAPES)), data.draw(INDEX_DTYPES)
    count = data.draw(st.integers(1, x.ndim + 1))
    begin, end = (integers(data, count, -5, 5, dtype) for _ in range(2))
    strides = data.draw(arrays(dtype, count, elements=st.sampled_from([1, -1, 2, -2, 3])))
    bounds = {"begin": begin, "end": end, "strides": strides}
    # One is always stored, since the number of items in the subscript has to be known.
    stored = data.draw(st.sets(st.sampled_from(sorted(bounds)), min_size=1))
    any_bits = st.integers(0, 2**count - 1)
    check_or_refuse(
        raw(
            "StridedSlice",
            input=x,
            **{name: const(bound) if name in stored else bound for name, bound in bounds.items()},
            begin_mask=data.draw(any_bits),
            end_mask=data.draw(any_bits),
            ellipsis_mask=data.draw(st.sampled_from([0, *(1 << bit for bit in range(count))])),
            new_axis_mask=data.draw(any_bits),
            shrink_axis_mask=data.draw(any_bits) & data.draw(any_bits),
        )
    )


@seeded
def test_padding(data):
    x = tensor(data, data.draw(SHAPES))
    widths = fed_or_stored(data, integers(data, (x.ndim, 2), 0, 2, data.draw(INDEX_DTYPES)))
    mode = data.draw(st.sampled_from(["CONSTANT", "REFLECT", "SYMMETRIC"]))
    if mode == "CONSTANT":
        raw("PadV2", input=x, paddings=widths, constant_values=np.array(7, x.dtype)).check()
    else:
        check_or_refuse(raw("MirrorPad", input=x, paddings=widths, mode=mode))


@seeded
def test_reductions(data):
    op = data.draw(st.sampled_from(["Sum", "Prod", "Mean", "Max", "Min"]))
    x = tensor(data, data.draw(SHAPES))
    axis = st.integers(-x.ndim, x.ndim - 1)
    axes = np.int32(data.draw(st.lists(axis, unique_by=lambda axis: axis % x.ndim)))
    raw(op, input=x, axis=fed_or_stored(data, axes), keep_dims=data.draw(st.booleans())).check()


@seeded
def test_gather(data):
    x = tensor(data, data.draw(FILLED_SHAPES))
    axis = data.draw(st.integers(0, x.ndim - 1))
    batch_dims = data.draw(st.integers(0, axis))
    shape = x.shape[:batch_dims] + data.draw(
        array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
    )
    indices = integers(data, shape, 0, x.shape[axis] - 1, data.draw(INDEX_DTYPES))
    axis = fed_or_stored(data, np.array(data.draw(st.sampled_from([axis, axis - x.ndim]))))
    needs_rank = batch_dims and isinstance(axis, const) and axis.array < 0
    case = raw("GatherV2", params=x, indices=indices, axis=axis, batch_dims=batch_dims)
    case.check(NEEDS_RANK if needs_rank else None)


@seeded
def test_gather_nd_and_scatter(data):
    x = tensor(data, data.draw(FILLED_SHAPES))
    depth = data.draw(st.integers(1, x.ndim))
    batch = data.draw(array_shapes(max_dims=2, min_side=0, max_side=3))
    indices = integers(data, (*batch, depth), 0, 11) % np.int32(x.shape[:depth])
    updates = ints(*batch, *x.shape[depth:], dtype=x.dtype)
    op = "TensorScatter" + data.draw(st.sampled_from(["Update", "Add", "Sub", "Max", "Min"]))
    raw("GatherNd", params=x, indices=indices).check()
    raw(op, tensor=x, indices=indices, updates=updates).check()


@seeded
def test_integer_division(data):
    op = data.draw(
        st.sampled_from(["Div", "FloorDiv", "TruncateDiv", "FloorMod", "Mod", "TruncateMod"])
    )
    dtype = data.draw(
        st.sampled_from(SIGNED[2:] if op in ("Mod", "TruncateMod") else SIGNED + UNSIGNED)
    )
    limits = np.iinfo(dtype)
    # The least integer is left out: dividing it by -1 can kill TensorFlow's process.
    numbers = st.integers(limits.min + 1, limits.max) | st.integers(max(limits.min, -7), 7)
    x, y = (
        data.draw(arrays(dtype, shape, elements=numbers, fill=st.nothing()))
        for shape in ((4, 1), 3)
    )
    check_or_refuse(raw(op, x=x, y=y))
