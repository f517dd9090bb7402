"""Cases for channels-first layouts, most of which TensorFlow cannot run on a CPU."""

import numpy as np

from tests.mappings.tensorflow.harness import raw, tf


def _first(per_axis):
    return [per_axis[0], per_axis[-1], *per_axis[1:-1]]


def in_both_layouts(op_type, data, first_format="NCHW", /, **arguments):
    """A channels-last case, and a channels-first one that is checked against it.

    `data` names the argument that has the layout; so does the first output.
    """
    last = raw(op_type, **arguments)
    perm = _first(range(arguments[data].ndim))
    moved = {**arguments, "data_format": first_format, data: arguments[data].transpose(perm)}
    for name in arguments.keys() & {"strides", "dilations", "ksize", "input_sizes"}:
        given = arguments[name]
        moved[name] = given[perm] if isinstance(given, np.ndarray) else _first(given)
    if pads := arguments.get("explicit_paddings"):
        moved["explicit_paddings"] = np.reshape(pads, (-1, 2))[perm].ravel().tolist()

    def reference(*inputs):
        y, *others = tf.nest.flatten(last.build(*map(tf.constant, last.inputs)))
        return [tf.transpose(y, perm), *others]

    return [last, raw(op_type, **moved).using(reference=reference)]
