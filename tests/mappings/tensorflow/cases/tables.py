import numpy as np
import tensorflow as tf

from tests.arrays import floats, strings
from tests.mappings.tensorflow.cases.sparse import i64
from tests.mappings.tensorflow.harness import case

KEYS, QUERIES = i64(5, 3, 9, 5), i64(3, 4, 5, 9, 12)


def in_turn(*steps):
    """The results of the last step, each having waited for the one before it."""
    done = []
    for step in steps:
        with tf.control_dependencies(tf.nest.flatten(done)):
            done = step()
    return done


def edited(make):
    def build(keys, values, queries):
        table = make()
        return in_turn(
            lambda: table.insert(keys, values),
            lambda: table.remove(queries[:2]),
            lambda: (table.lookup(queries), table.size()),
        )

    return build


def dense(default):
    return lambda: tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, default, -1, -2)


def of_vectors():
    return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [7.0, 8.0])


def restored_buckets(queries):
    table = dense(7.0)()
    # As from a checkpoint, the shapes are not known beforehand.
    saved = i64([-1], [5], [-2], [3]), floats(4, 1)
    keys, values = (tf.io.parse_tensor(tf.io.serialize_tensor(x), x.dtype) for x in saved)
    return in_turn(
        lambda: tf.raw_ops.LookupTableImportV2(
            table_handle=table.resource_handle, keys=keys, values=values
        ),
        lambda: (table.lookup(queries), table.size()),
    )


def by_reference(op_type, **attrs):
    def build(keys, values):
        dtypes = {"key_dtype": tf.string, "value_dtype": tf.float32}
        table = {"table_handle": getattr(tf.raw_ops, op_type)(**dtypes, **attrs)}
        return in_turn(
            lambda: tf.raw_ops.LookupTableImport(**table, keys=keys[:1], values=values[:1]),
            lambda: tf.raw_ops.LookupTableInsert(**table, keys=keys[1:], values=values[1:]),
            lambda: (
                tf.raw_ops.LookupTableSize(**table),
                tf.raw_ops.LookupTableExport(**table, Tkeys=tf.string, Tvalues=tf.float32),
            ),
        )

    return build


def filled_once(op_type, suffix):
    def build(queries):
        table = getattr(tf.raw_ops, op_type)(key_dtype=tf.int64, value_dtype=tf.string)
        fill, find = (
            getattr(tf.raw_ops, op + suffix) for op in ("InitializeTable", "LookupTableFind")
        )
        return in_turn(
            lambda: fill(table_handle=table, keys=KEYS[:2], values=["a", "b"]),
            lambda: find(table_handle=table, keys=queries, default_value="?"),
        )

    return build


CASES = [
    case("dense", edited(dense(7.0)), KEYS, floats(4), QUERIES),
    case("dense", edited(dense([7.0, 8.0])), KEYS, floats(4, 2), QUERIES),
    case("dense", edited(dense(7.0)), -KEYS // 5, floats(4), QUERIES).using(fails="deleted key"),
    case("of_vectors", edited(of_vectors), KEYS, floats(4, 2), QUERIES[1:].reshape(2, 2)),
    case("restored_buckets", restored_buckets, np.int64([5, 3, 4])),
    case("by_reference", by_reference("MutableHashTable"), strings("a", "a"), floats(2)),
    case(
        "by_reference",
        by_reference("MutableHashTableOfTensors", value_shape=[3]),
        strings("a", "a"),
        floats(2, 3),
    ),
    case("filled_once", filled_once("HashTable", ""), QUERIES),
    case("filled_once", filled_once("AnonymousHashTable", "V2"), QUERIES),
]
