"""The process in which TensorFlow runs the graph in the folder that it is given."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from graphferry.parity.references.worker import Run, main


def start(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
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
        if session is None or (is_first and plan["has_state"]):
            session = tf.compat.v1.Session(graph=graph, config=config)
            for steps, paths in plan["setups"]:
                session.run(steps, paths)
        return list(session.run(plan["outputs"], feeds))

    return run, tf.__version__


if __name__ == "__main__":
    main(start)
