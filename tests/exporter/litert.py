"""Running a TFLite export in LiteRT, with its default settings, beside the core."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from graphferry.graph.dtypes import as_array


def runner(path):
    """A function from feeds to outputs. Unlike LiteRT's own runner, it can give an empty array."""
    interpreter = Interpreter(str(path))
    signature = interpreter.get_signature_runner("serving_default")
    inputs, outputs = signature.get_input_details(), signature.get_output_details()

    def run(feeds):
        for name, x in inputs.items():
            interpreter.resize_tensor_input(x["index"], np.int32(feeds[name].shape))
        interpreter.allocate_tensors()
        for name, x in inputs.items():
            if feeds[name].size:
                interpreter.set_tensor(x["index"], feeds[name])
        interpreter.invoke()
        details = {y["index"]: y for y in interpreter.get_output_details()}
        return {name: fetched(details[y["index"]]) for name, y in outputs.items()}

    def fetched(y):
        is_empty = 0 in y["shape"]
        array = np.zeros(y["shape"], y["dtype"]) if is_empty else interpreter.get_tensor(y["index"])
        return as_array(array)

    return run


def check(trial, folder, agree=None):
    trial.model.save(path := folder / "model.tflite")
    feeds = {**trial.model.program.defaults, **trial.feeds}
    results = list(map(runner(path)(feeds).get, trial.model.outputs))
    trial.assert_gives(results, agree)
