"""The subprocess that decodes modules with jaxlib, whose parser can crash on damaged bytes.

It is run by its path, and imports nothing of graphferry, so that it starts quickly. Each message
is a length and that many bytes. A module is answered with JSON, and then its constants' bytes.
"""

from __future__ import annotations

import faulthandler
import json
import re
import sys
from typing import IO, Any

IDLE_SECONDS = 10
_SPARE_BYTES = 2 << 30
_MOST_EXPANSION = 64
_STRUCTURES = ("Conv", "Dot", "Gather", "Scatter")


def send(stream: IO[bytes], message: Any) -> None:
    stream.write(memoryview(message).nbytes.to_bytes(8, "little"))
    stream.write(message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    size = int.from_bytes(header := stream.read(8), "little")
    if len(header) < 8 or len(message := stream.read(size)) < size:
        raise EOFError
    return message


def _elements_text(printed: str) -> bytes:
    return printed.partition("dense<")[2].partition(">")[0].encode()


class _Encoder:
    """Turns one module into JSON."""

    def __init__(self, ir: Any, stablehlo: Any) -> None:
        self.ir, self.stablehlo = ir, stablehlo
        self.numbers: dict[Any, int] = {}
        self.buffers: list[bytes] = []
        self.tensor_types: list[Any] = []
        self.tensors: dict[Any, Any] = {}
        """A file stores a tensor once, however many ops hold it, and so does the answer."""

    def module(self, module: Any) -> dict[str, Any]:
        top = (view.operation for view in module.body.operations)
        functions = {
            op.attributes["sym_name"].value: self.block(op.regions[0])
            for op in top
            if op.name == "func.func" and len(op.regions[0].blocks)
        }
        return {
            "functions": functions,
            "types": [self.type(value.type) for value in self.numbers],
            "attrs": self.attrs(module.operation),
            "tensors": self.tensor_types,
        }

    def values(self, values: Any) -> list[int]:
        return [self.numbers.setdefault(value, len(self.numbers)) for value in values]

    def block(self, region: Any) -> list[Any]:
        (block,) = region.blocks
        arguments, (*body, last) = self.values(block.arguments), block.operations
        operations = [
            [
                op.name,
                self.values(op.operands),
                self.values(op.results),
                self.attrs(op),
                [self.block(inner) for inner in op.regions],
            ]
            for op in (view.operation for view in body)
        ]
        return [arguments, operations, self.values(last.operands)]

    def type(self, type: Any) -> list[Any] | None:
        if not isinstance(type, self.ir.ShapedType):
            return None
        shape = [None if size < 0 else size for size in type.shape] if type.has_rank else None
        return [str(type.element_type), shape]

    def attrs(self, op: Any) -> dict[str, Any]:
        if op.name.endswith(".constant") and "complex" in str(op.results[0].type):
            # The bindings abort when they are asked for an attribute of complex numbers.
            text = op.get_asm(print_generic_op_form=True, use_local_scope=True)
            return {"value": self.tensor(op.results[0].type, _elements_text(text), is_text=True)}
        named = (op.attributes[position] for position in range(len(op.attributes)))
        return {item.name: self.attr(item.attr) for item in named}

    def attr(self, attr: Any) -> Any:
        ir = self.ir
        if isinstance(attr, ir.DenseElementsAttr):
            if attr not in self.tensors:
                self.tensors[attr] = self.dense(attr)
            return self.tensors[attr]
        if isinstance(attr, ir.StringAttr):
            return attr.value_bytes.decode(errors="replace")
        if isinstance(attr, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
            return attr.value
        if isinstance(attr, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
            return list(attr)
        if isinstance(attr, ir.ArrayAttr):
            return [self.attr(item) for item in attr]
        if isinstance(attr, ir.DictAttr):
            return {attr[i].name: self.attr(attr[i].attr) for i in range(len(attr))}
        for structure in _STRUCTURES:
            kind = getattr(self.stablehlo, f"{structure}DimensionNumbers")
            if kind.isinstance(attr):
                fields = (name for name, field in vars(kind).items() if isinstance(field, property))
                return {name: getattr(kind(attr), name) for name in fields}
        enumeration = re.fullmatch(r"#\w+<\w+ (\w+)>", str(attr))
        return enumeration[1] if enumeration else str(attr)

    def dense(self, attr: Any) -> dict[str, Any]:
        """Its bytes or, for the types that the bindings give none for, its text."""
        element = str(attr.type.element_type)
        if attr.is_splat or not re.fullmatch("f(32|64)|u?i(8|16|32|64)", element) or not len(attr):
            return self.tensor(attr.type, _elements_text(str(attr)), is_text=True)
        return self.tensor(attr.type, bytes(attr), is_text=False)

    def tensor(self, type: Any, content: bytes, *, is_text: bool) -> dict[str, Any]:
        self.tensor_types.append([self.type(type), is_text])
        self.buffers.append(content)
        return {"#tensor": len(self.buffers) - 1}


def _answer(serialized: bytes) -> list[bytes]:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import chlo, sdy, stablehlo

    problems: list[str] = []

    def note(diagnostic: Any) -> bool:
        problems.append(diagnostic.message)
        return True

    with ir.Context() as context:
        context.enable_multithreading(False)
        for dialect in (stablehlo, chlo, sdy):
            dialect.register_dialect(context)
        context.attach_diagnostic_handler(note)
        try:
            module = stablehlo.deserialize_portable_artifact(context, serialized)
            module.operation.verify()
            encoder = _Encoder(ir, stablehlo)
            return [json.dumps(encoder.module(module)).encode(), *encoder.buffers]
        except (ValueError, RecursionError, ir.MLIRError) as error:
            return [json.dumps({"error": problems[0] if problems else str(error)}).encode()]


def _limit_memory(size: int) -> None:
    """A damaged count can ask for any amount. Only Linux enforces this limit."""
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        soft = size if hard == resource.RLIM_INFINITY else min(size, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _serve() -> None:
    """The watchdog ends the process when it is idle, and when the parser hangs."""
    while True:
        faulthandler.dump_traceback_later(IDLE_SECONDS, exit=True)
        _limit_memory(sys.maxsize)
        serialized = receive(sys.stdin.buffer)
        _limit_memory(_SPARE_BYTES + _MOST_EXPANSION * len(serialized))
        faulthandler.dump_traceback_later(20 + len(serialized) / 2**17, exit=True)
        for message in _answer(serialized):
            send(sys.stdout.buffer, message)


if __name__ == "__main__":
    _serve()
