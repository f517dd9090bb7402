"""Small ONNX models, written as text."""

import numpy as np
import onnx
import onnx.parser


def onnx_model(text, **weights):
    """`text` is a graph without its name. Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> graph {text}')
    for node in model.graph.node:
        node.name = node.output[0]
    arrays = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    model.graph.initializer.extend(arrays)
    return model


def saved(model, path):
    onnx.save(model, path)
    return path


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")
