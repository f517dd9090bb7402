"""Each graph is built in TensorFlow 1's frames and in TensorFlow 2's functions."""

import contextlib

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import control_flow_util, gen_control_flow_ops

from tests.arrays import bools, floats, ints, strings
from tests.mappings.tensorflow.harness import case, raw

X = floats(3, 2)
YES, NO = np.array(True), np.array(False)


@contextlib.contextmanager
def frames():
    control_flow_util.ENABLE_CONTROL_FLOW_V2, before = (
        False,
        control_flow_util.ENABLE_CONTROL_FLOW_V2,
    )
    try:
        yield
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


def both(build, *inputs, **settings):
    return [
        case(f"{build.__name__}_frames", frames()(build), *inputs).using(**settings),
        case(build.__name__, build, *inputs).using(**settings),
    ]


def count(n):
    return np.array(n, np.int32)


def shared_work(p, x):
    def then():
        y = tf.exp(x)
        return y + 1, y * 2

    return tf.cond(p, then, lambda: (x, -x))


def constants_only(p):
    return tf.cond(p, lambda: 1, lambda: 2)


def chained_on_one_predicate(p, x):
    for step in range(3):
        x = tf.cond(p, lambda x=x: x * 2, lambda x=x, step=step: x - step)
    return x


def nested(p, q, x):
    return tf.cond(
        p,
        lambda: tf.cond(q, lambda: x + 1, lambda: tf.cond(p, lambda: x * 3, lambda: x)),
        lambda: -x,
    )


def only_the_taken_branch_runs(i, x):
    return tf.cond(i < 3, lambda: tf.gather(x, i), lambda: x[0] * 0)


def asserting_branch(p, x):
    def checked():
        with tf.control_dependencies([tf.Assert(tf.reduce_all(x > 9), ["too small", x])]):
            return tf.identity(x)

    return tf.cond(p, checked, lambda: x)


def trained_through(p, x):
    y, _ = shared_work(p, x)
    tf.gradients(y, x)
    return y


def switch_case(i, x):
    return tf.switch_case(i, [lambda k=k: x * float(k) for k in range(5)])


def loop_in_loop(n, x):
    def outer(i, y):
        return i + 1, tf.while_loop(lambda j, z: j < i, lambda j, z: (j + 1, z * 0.5 + x), [0, y])[
            1
        ]

    return tf.while_loop(lambda i, y: i < n, outer, [0, x])


def cond_in_loop_in_cond(p, n):
    def step(i, total):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: total + i, lambda: total * 2)

    return tf.cond(p, lambda: tf.while_loop(lambda i, _: i < n, step, [0, 0])[1], lambda: -n)


def growing_shape(n, x):
    invariants = [tf.TensorShape([]), tf.TensorShape(None)]
    return tf.while_loop(
        lambda i, y: i < n, lambda i, y: (i + 1, tf.concat([y, y], 0)), [0, x], invariants
    )


def mapped(x):
    return [tf.map_fn(tf.sin, x), tf.scan(lambda a, b: a * b, x, reverse=True)]


def array_by_index(x, i):
    array = tf.TensorArray(tf.float32, 4, element_shape=[2], clear_after_read=False).scatter(i, x)
    return [array.read(1), array.read(3), array.gather(i[::-1]), array.stack(), array.size()]


def growing_array(n, x):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False)
    _, array = tf.while_loop(
        lambda i, a: i < n, lambda i, a: (i + 1, a.write(i, x[:i])), [0, array]
    )
    return array.concat()


def split_array(x, lengths):
    array = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, lengths)
    return [array.read(0), array.read(1)]


def read_beyond(x, i):
    return tf.TensorArray(tf.float32, 3).unstack(x).read(i)


def retired_array_ops(version):
    def build(x, use=version):
        def op(name, **arguments):
            return getattr(tf.raw_ops, f"TensorArray{name}{use}")(**arguments)

        make = {
            "V3": tf.raw_ops.TensorArrayV3,
            "V2": tf.raw_ops.TensorArrayV2,
            "": tf.raw_ops.TensorArray,
        }
        made = [make[use](size=3, dtype=tf.float32, clear_after_read=False) for _ in range(3)]
        a, b, c = (m.handle if use == "V3" else m for m in made)
        flow = op("Scatter", handle=a, indices=[2, 0], value=x[:2], flow_in=0.0)
        flow = op("Write", handle=a, index=1, value=x[2], flow_in=flow)
        split = op("Split", handle=b, value=x, lengths=[1, 0, 2], flow_in=0.0)
        with tf.control_dependencies([op("Close", handle=c)]):
            return [
                op("Read", handle=a, index=2, flow_in=flow, dtype=tf.float32),
                op("Gather", handle=a, indices=[1, 0], flow_in=flow, dtype=tf.float32),
                op("Size", handle=a, flow_in=flow),
                op("Concat", handle=b, flow_in=split, dtype=tf.float32),
            ]

    return case(f"TensorArray{version}", build, X).using(
        producer=15, reference=lambda x: build(x, "V3")
    )


def stack_of_items(x):
    items = tf.raw_ops.EmptyTensorList(
        element_shape=[2], max_num_elements=-1, element_dtype=tf.float32
    )
    for row in range(3):
        items = tf.raw_ops.TensorListPushBack(input_handle=items, tensor=x[row])
    items, last = tf.raw_ops.TensorListPopBack(
        input_handle=items, element_shape=[2], element_dtype=tf.float32
    )
    size = tf.raw_ops.TensorListLength(input_handle=items) + 2
    items = tf.raw_ops.TensorListResize(input_handle=items, size=size)
    return last, tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=[2], element_dtype=tf.float32
    )


def scattered_list(x, i):
    items = tf.raw_ops.TensorListScatterV2(tensor=x, indices=i, element_shape=[2], num_elements=5)
    return tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=[2], element_dtype=tf.float32
    )


def stateful_branches(p, i, x):
    def noisy():
        return x + 0 * tf.random.uniform([])

    looped = tf.while_loop(lambda n, _: n < i, lambda n, _: (n + 1, noisy()), [0, -x])
    return (
        tf.cond(p, noisy, lambda: -x),
        tf.switch_case(i, [lambda: -x, noisy]),
        looped,
        tf.function(noisy)(),
    )


def stateful_case(i, x):
    branches = [tf.function(f).get_concrete_function(tf.TensorSpec(None)) for f in (tf.sin, tf.cos)]
    return tf.raw_ops.Case(branch_index=i, input=[x], Tout=[tf.float32], branches=branches)


def merge_by_hand(p, x):
    dead, live = tf.raw_ops.Switch(data=x, pred=p)
    return tf.raw_ops.Merge(inputs=[live * 2, dead - 1])


def merge_of_three(p, q, x):
    no, yes = tf.raw_ops.Switch(data=x, pred=p)
    neither, only_q = tf.raw_ops.Switch(data=no, pred=q)
    return tf.raw_ops.Merge(inputs=[only_q + 1, yes + 2, neither + 3])


def switch_n(i, x):
    graph = tf.compat.v1.get_default_graph()
    attrs = {"T": tf.compat.v1.AttrValue(type=1), "num_outs": tf.compat.v1.AttrValue(i=3)}
    outputs = graph.create_op(
        "_SwitchN", [x, i], [tf.float32] * 3, attrs=attrs, name="switch"
    ).outputs
    return tf.raw_ops.Merge(inputs=[y + k for k, y in enumerate(outputs)])[0]


def reference_through_frames(p, x):
    variable = tf.raw_ops.VariableV2(shape=[3, 2], dtype=tf.float32)
    ref = tf.raw_ops.RefIdentity(input=tf.raw_ops.Assign(ref=variable, value=x))
    no, yes = tf.raw_ops.RefSwitch(data=ref, pred=p)
    ref, _ = tf.raw_ops.RefMerge(inputs=[no, yes])
    entered = gen_control_flow_ops.ref_enter(ref, "loop", is_constant=False)
    merged, _ = tf.raw_ops.RefMerge(inputs=[entered, entered])
    with tf.control_dependencies([merged.op]):  # puts the constants inside the loop
        going = tf.raw_ops.LoopCond(input=tf.reduce_max(merged) < 20)
    done, more = tf.raw_ops.RefSwitch(data=merged, pred=going)
    following = tf.raw_ops.RefNextIteration(data=tf.raw_ops.AssignAdd(ref=more, value=tf.abs(more)))
    merged.op._update_input(1, following)
    return tf.raw_ops.RefExit(data=done) + 0


CASES = [
    *(
        c
        for p in (YES, NO)
        for build in (shared_work, chained_on_one_predicate)
        for c in both(build, p, X)
    ),
    *(c for p in (YES, NO) for c in both(constants_only, p)),
    *(c for p, q in ((YES, YES), (YES, NO), (NO, YES)) for c in both(nested, p, q, X)),
    *both(trained_through, YES, X),
    *both(only_the_taken_branch_runs, count(7), X),
    *both(asserting_branch, NO, X),
    *both(asserting_branch, YES, X, fails="too small"),
    *(c for i in (-1, 0, 3, 9) for c in both(switch_case, count(i), X)),
    *(c for n in (0, 4) for c in both(loop_in_loop, count(n), X, static_only=n == 0)),
    *(c for p in (YES, NO) for c in both(cond_in_loop_in_cond, p, count(5))),
    *both(growing_shape, count(2), X),
    *both(mapped, X),
    *both(array_by_index, X, np.int32([2, 0, 1])),
    *both(growing_array, count(3), X),
    *both(split_array, X, np.int64([1, 2])),
    *both(read_beyond, X, count(-1), fails="out of range"),
    *(retired_array_ops(version) for version in ("", "V2", "V3")),
    case("stack_of_items", stack_of_items, X),
    case("scattered_list", scattered_list, X, np.int32([3, 0, 1])),
    case("stateful_branches", stateful_branches, YES, count(1), X).using(static_only=True),
    case("stateful_case", stateful_case, count(0), X),
    case("call", lambda x: tf.function(lambda y: tf.function(tf.sin)(y) + x)(-x), X),
    *(case("merge_by_hand", merge_by_hand, p, X) for p in (YES, NO)),
    *(case("merge_of_three", merge_of_three, *bools(2, seed=seed), X) for seed in range(4)),
    *(case("switch_n", switch_n, count(i), X) for i in (0, 1, 7)),
    case("dead_output", lambda p, x: tf.raw_ops.Switch(data=x, pred=p)[1], NO, X).using(
        fails="not taken"
    ),
    case("reference_through_frames", reference_through_frames, YES, X).using(static_only=True),
    *(
        case(
            "truth",
            lambda x: tf.raw_ops.If(
                cond=x,
                input=[],
                Tout=[tf.int32],
                then_branch=tf.function(lambda: tf.constant(1)).get_concrete_function(),
                else_branch=tf.function(lambda: tf.constant(2)).get_concrete_function(),
            ),
            x,
        )
        for x in (count(0), np.array(b"a"), ints(0), np.zeros(1, bool), strings(""))
    ),
    *(raw(op, tensor=X, message="x") for op in ("CheckNumerics", "CheckNumericsV2")),
    raw("CheckNumerics", tensor=np.float32([1, np.inf]), message="logits").using(fails="logits"),
]
