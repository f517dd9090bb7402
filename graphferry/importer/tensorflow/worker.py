"""Running an extracted graph in TensorFlow. Only a subprocess imports this."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from graphferry.errors import GraphFerryError
from graphferry.formats.registry import Run
from graphferry.graph.dtypes import as_array


def start(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    if plan["is_quantized"]:
        # On some processors oneDNN's kernels would take over, and they round to other levels.
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        graph_def = tf.compat.v1.GraphDef.FromString((folder / "graph.pb").read_bytes())
        tf.import_graph_def(graph_def, name="")
    os.chdir(plan["folder"] or folder)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = not plan["optimise"]
    session = None

    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        nonlocal session
        try:
            if session is None or (is_first and plan["has_state"]):
                session = tf.compat.v1.Session(graph=graph, config=config)
                for steps, paths in plan["setups"]:
                    session.run(steps, paths)
            arrays = map(as_array, session.run(plan["outputs"], feeds))
        except tf.errors.OpError as error:
            # It puts a Python stack before the node's name and the cause.
            cause = re.sub(r"(?s)^Graph execution error:.*?\nNode: ", "at ", error.message)
            raise GraphFerryError(cause) from None
        # A quantised result is a record, whose one field holds the integers.
        return [x.view(x.dtype[0]) if x.dtype.names else x for x in arrays]

    return run, tf.__version__
