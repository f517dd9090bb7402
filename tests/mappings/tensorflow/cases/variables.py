import numpy as np
import tensorflow as tf

from tests.arrays import floats, ints, strings
from tests.mappings.tensorflow.harness import case

X = floats(4, 2)
ROWS = np.int32([[3, 0], [3, 1]])
SCATTERS = ("Add", "Sub", "Mul", "Div", "Min", "Max")


def reference(op, declare=tf.raw_ops.VariableV2, **names):
    def build(x, *operands):
        variable = declare(shape=x.shape, dtype=x.dtype)
        ref = tf.raw_ops.Assign(ref=variable, value=x)
        updated = getattr(tf.raw_ops, op)(ref=ref, **dict(zip(names, operands, strict=True)))
        return updated + 0, tf.raw_ops.IsVariableInitialized(ref=updated)

    return case(op, build, X, *names.values())


def after(step, build):
    with tf.control_dependencies([step]):
        return build()


def resource(op, handle="resource", constants=None, **names):
    def build(x, *operands):
        variable = tf.raw_ops.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name="v")
        arguments = {
            handle: variable,
            **dict(zip(names, operands, strict=True)),
            **(constants or {}),
        }
        assigned = tf.raw_ops.AssignVariableOp(resource=variable, value=x)
        result = after(assigned, lambda: getattr(tf.raw_ops, op)(**arguments))
        final = after(result, lambda: tf.raw_ops.ReadVariableOp(resource=variable, dtype=x.dtype))
        return final if isinstance(result, tf.Operation) else (final, result)

    return case(op, build, X, *names.values())


def updated_in_control_flow(n, x):
    variable = tf.raw_ops.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name="v")

    def add():
        return after(
            tf.raw_ops.AssignAddVariableOp(resource=variable, value=x), lambda: tf.constant(1)
        )

    def step(i):
        return [i + tf.cond(i < 2, add, lambda: 1)]

    assigned = tf.raw_ops.AssignVariableOp(resource=variable, value=x)
    (done,) = after(assigned, lambda: tf.while_loop(lambda i: i < n, step, [0]))
    return after(done, lambda: tf.raw_ops.ReadVariableOp(resource=variable, dtype=x.dtype))


def static_table(keys, values, default):
    def build(queries):
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(keys, values), default
        )
        return table.lookup(queries), table.size()

    return build


def initialized_table(queries):
    table = tf.raw_ops.HashTableV2(key_dtype=tf.int32, value_dtype=tf.float32)
    filled = tf.raw_ops.InitializeTableV2(
        table_handle=table, keys=[2, 1, 2], values=[0.5, 1.5, 0.5]
    )
    return after(
        filled,
        lambda: tf.raw_ops.LookupTableFindV2(table_handle=table, keys=queries, default_value=-1.0),
    )


def mutable_table(keys, values, queries):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    inserted = table.insert(keys, values)
    return after(
        inserted, lambda: (table.lookup(queries), table.size(), tf.sort(table.export()[1]))
    )


CASES = [
    reference("ScatterMax", indices=ROWS[0], updates=np.float32([[np.nan, 9], [-9, np.nan]])),
    *(reference(op, value=floats(4, 2, seed=1)) for op in ("AssignAdd", "AssignSub")),
    reference("AssignAdd", tf.raw_ops.Variable, value=X),
    *(resource(f"{op}VariableOp", value=floats(4, 2, seed=1)) for op in ("AssignAdd", "AssignSub")),
    *(
        make(f"{prefix}Scatter{kind}", indices=ROWS, updates=floats(2, 2, 2))
        for kind in SCATTERS
        for make, prefix in ((reference, ""), (resource, "Resource"))
    ),
    reference("ScatterAdd", indices=ROWS, updates=floats()).using(static_only=True),
    reference("ScatterAdd", indices=np.int32([-1]), updates=floats(1, 2)).using(
        fails="out of range"
    ),
    reference("ScatterUpdate", indices=ROWS[0], updates=floats(2, 2)),
    resource("ResourceScatterUpdate", indices=ROWS[0], updates=floats(2, 2)),
    *(
        reference(f"ScatterNd{kind}", indices=ROWS, updates=floats(2))
        for kind in ("Update", "Add", "Sub")
    ),
    *(
        resource(f"ResourceScatterNd{kind}", "ref", indices=ROWS, updates=floats(2))
        for kind in ("Update", "Add", "Sub")
    ),
    resource("ResourceGather", constants={"dtype": tf.float32}, indices=ROWS),
    resource(
        "ResourceGather",
        constants={"dtype": tf.float32, "batch_dims": 1},
        indices=ints(4, 3, low=0, high=2),
    ),
    resource("ResourceGatherNd", constants={"dtype": tf.float32}, indices=ROWS),
    resource("VarIsInitializedOp"),
    resource("DisableCopyOnRead"),
    resource("VariableShape", "input"),
    case("updated_in_control_flow", updated_in_control_flow, np.int32(3), X),
    case("strings", static_table(["b", "a", "c"], [1, 2, 3], -1), strings(["a", ""], ["z", "c"])),
    case("integers", static_table(np.int64([5, -1]), ["x", "y"], "?"), np.int64([5, 0, -1, 9])),
    case("initialized_table", initialized_table, np.int32([0, 1, 2, 3])),
    case(
        "mutable_table",
        mutable_table,
        strings("a", "b", "a"),
        np.int64([1, 2, 3]),
        strings("a", "c"),
    ),
]
