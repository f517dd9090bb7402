"""Running a model in LiteRT. Only a subprocess imports this."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from graphferry.errors import GraphFerryError
from graphferry.formats.registry import Run


def start(folder: Path, plan: dict[str, Any]) -> tuple[Run, str]:
    """The plan gives the file's `path` and its `signature`, or else each tensor's index by name."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    if plan["flex"]:
        raise GraphFerryError(f"it has no kernels for {', '.join(plan['flex'])}")
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    resolver = OpResolverType.AUTO if plan["optimise"] else plain

    def load() -> Any:
        loaded = Interpreter(str(folder / plan["path"]), experimental_op_resolver_type=resolver)
        if plan["signature"] is None:
            return _TensorRunner(loaded, plan["tensors"], plan["outputs"])
        return loaded.get_signature_runner(plan["signature"])

    runners, is_fresh = [load()], [True]

    def run(feeds: dict[str, Any], is_first: bool) -> list[Any]:
        # Nothing else resets resource variables.
        if is_first and not is_fresh[0]:
            runners[0] = load()
        is_fresh[0] = False
        # LiteRT wants a value even for an input that no output needs.
        inputs = {
            name: feeds[name] if name in feeds else np.zeros(detail["shape"], detail["dtype"])
            for name, detail in runners[0].get_input_details().items()
        }
        results = runners[0](**inputs)
        return [results[name] for name in plan["outputs"]]

    return run, version("ai-edge-litert")


class _TensorRunner:
    """Does for a model without signatures what LiteRT's signature runner does for others."""

    def __init__(self, interpreter: Any, indices: dict[str, int], outputs: list[str]) -> None:
        self.interpreter, self.indices, self.outputs = interpreter, indices, outputs

    def get_input_details(self) -> dict[str, Any]:
        details = {detail["index"]: detail for detail in self.interpreter.get_input_details()}
        return {name: details[index] for name, index in self.indices.items() if index in details}

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        for name, array in inputs.items():
            self.interpreter.resize_tensor_input(self.indices[name], array.shape)
        self.interpreter.allocate_tensors()
        for name, array in inputs.items():
            self.interpreter.set_tensor(self.indices[name], array)
        self.interpreter.invoke()
        return {name: self.interpreter.get_tensor(self.indices[name]) for name in self.outputs}
