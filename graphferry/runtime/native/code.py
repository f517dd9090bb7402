"""Writing LLVM code with Python's operators. A number is a scalar or a vector, and they mix freely."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from graphferry.graph.dtypes import BOOL, FLOAT32, INT64, DType
from graphferry.runtime.native.target import Target

POINTER, WORD, VOID = ir.PointerType(), ir.IntType(64), ir.VoidType()
_I32 = ir.IntType(32)


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    if dtype.kind == "f":
        element = ir.FloatType() if dtype == FLOAT32 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(floats: str, signed: str, unsigned: str = "") -> Callable[..., Number]:
    def apply(a: Number, b: Any) -> Number:
        a, b = a.code.alike(a, b)
        name = {"f": floats, "u": unsigned or signed}.get(a.dtype.kind, signed)
        return a.like(getattr(a.code.builder, name)(a.value, b.value))

    return apply


def _reflected(operator: Callable[..., Number]) -> Callable[..., Number]:
    return lambda b, a: operator(b.code.number(a, b.dtype), b)


def _comparison(symbol: str) -> Callable[..., Number]:
    def compare(a: Number, b: Any) -> Number:
        a, b = a.code.alike(a, b)
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return a.like(getattr(a.code.builder, name)(symbol, a.value, b.value), BOOL)

    return compare


class Number:
    """Arithmetic is as in C: integers wrap, and their quotients round toward zero."""

    def __init__(self, code: Code, value: Any, dtype: DType) -> None:
        self.code, self.value, self.dtype = code, value, dtype

    @property
    def lanes(self) -> int:
        return getattr(self.value.type, "count", 1)

    @property
    def suffix(self) -> str:
        """What the name of an intrinsic calls its type."""
        bits = 1 if self.dtype == BOOL else 8 * self.dtype.itemsize
        return (
            f"v{self.lanes}" * (self.lanes > 1) + f"{'f' if self.dtype.kind == 'f' else 'i'}{bits}"
        )

    def like(self, value: Any, dtype: DType | None = None) -> Number:
        return Number(self.code, value, dtype or self.dtype)

    def spread(self, lanes: int) -> Number:
        if lanes == self.lanes:
            return self
        b, vector = self.code.builder, llvm_type(self.dtype, lanes)(ir.Undefined)
        first = b.insert_element(vector, self.value, _I32(0))
        return self.like(b.shuffle_vector(first, vector, ir.VectorType(_I32, lanes)(None)))

    def bits_as(self, dtype: Any) -> Number:
        type = llvm_type(dtype := np.dtype(dtype), self.lanes)
        return self.like(self.code.builder.bitcast(self.value, type), dtype)

    def astype(self, dtype: Any) -> Number:
        """A float must be within the range of an integer dtype."""
        old, new = self.dtype, np.dtype(dtype)
        if new == BOOL:
            return self != 0
        if old.kind == new.kind == "f":
            name = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif "f" in (old.kind, new.kind):
            name = "fptosi" if old.kind == "f" else "sitofp" if old.kind == "i" else "uitofp"
        else:
            name = "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return self.like(
            getattr(self.code.builder, name)(self.value, llvm_type(new, self.lanes)), new
        )

    def apply(self, intrinsic: str, *others: Any) -> Number:
        """An LLVM intrinsic whose operands and result all have one type."""
        first, *_ = args = self.code.alike(self, *others)
        name = f"llvm.{intrinsic}.{first.suffix}"
        return self.like(self.code.call(name, first.value.type, *(x.value for x in args)))

    def times_plus(self, factor: Any, term: Any) -> Number:
        """Rounded once, where the processor can."""
        return self.apply("fmuladd", factor, term)

    def larger(self, other: Any) -> Number:
        """`other` only if it is larger: a NaN in `self` stays, and one in `other` is passed over."""
        return (self < other).select(other, self)

    def smaller(self, other: Any) -> Number:
        return (self > other).select(other, self)

    def select(self, a: Any, b: Any) -> Any:
        if isinstance(a, Pointer):
            return Pointer(
                self.code, self.code.builder.select(self.value, a.value, b.value), a.dtype
            )
        a, b = self.code.alike(a, b, lanes=self.lanes)
        return a.like(self.code.builder.select(self.value, a.value, b.value))

    def reduced(self, combine: Callable[[Number, Number], Number]) -> Number:
        """Its lanes combined into a scalar, half with half."""
        x, b, half = self, self.code.builder, self.lanes // 2
        while half:
            order = ir.VectorType(_I32, x.lanes)([i ^ half for i in range(x.lanes)])
            x, half = combine(x, x.like(b.shuffle_vector(x.value, x.value, order))), half // 2
        return x.like(b.extract_element(x.value, _I32(0)))

    def __neg__(self) -> Number:
        b = self.code.builder
        return self.like(b.fneg(self.value)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Number:
        return self ^ True

    def __bool__(self) -> bool:
        raise TypeError("a number in generated code has no truth value")

    __add__, __sub__ = _operator("fadd", "add"), _operator("fsub", "sub")
    __mul__, __truediv__ = _operator("fmul", "mul"), _operator("fdiv", "")
    __floordiv__, __mod__ = _operator("", "sdiv"), _operator("", "srem")
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __radd__, __rsub__, __rmul__ = _reflected(__add__), _reflected(__sub__), _reflected(__mul__)
    __rtruediv__ = _reflected(__truediv__)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]


class Pointer:
    """Offsets count elements. With a `mask`, no memory is touched for the lanes that are off."""

    def __init__(self, code: Code, value: Any, dtype: DType) -> None:
        self.code, self.value, self.dtype = code, value, dtype
        self._stored = np.dtype(np.uint8) if dtype == BOOL else dtype

    def __add__(self, offset: Any) -> Pointer:
        index, element = self.code.number(offset).value, llvm_type(self._stored)
        moved = self.code.builder.gep(self.value, [index], source_etype=element)
        return Pointer(self.code, moved, self.dtype)

    def __getitem__(self, offset: Any) -> Number:
        return (self + offset).load()

    def __setitem__(self, offset: Any, x: Any) -> None:
        (self + offset).store(self.code.number(x, self.dtype))

    def to(self, dtype: Any) -> Pointer:
        return Pointer(self.code, self.value, np.dtype(dtype))

    def load(self, lanes: int = 1, mask: Number | None = None) -> Number:
        """Lanes that are off are zero."""
        code, zero = self.code, self.code.number(0, self._stored, lanes)
        if mask is None:
            value = code.builder.load(self.value, align=1, typ=zero.value.type)
        else:
            args = self.value, _I32(1), mask.value, zero.value
            value = code.call(f"llvm.masked.load.{zero.suffix}.p0", zero.value.type, *args)
        return zero.like(value).astype(self.dtype)

    def store(self, x: Number, mask: Number | None = None) -> None:
        x = x.astype(self._stored)
        if mask is None:
            self.code.builder.store(x.value, self.value, align=1)
        else:
            args = x.value, self.value, _I32(1), mask.value
            self.code.call(f"llvm.masked.store.{x.suffix}.p0", VOID, *args)

    def prefetch(self) -> None:
        """Into the level 2 cache. It is only a hint, so it may point anywhere."""
        self.code.call("llvm.prefetch.p0", VOID, self.value, *map(_I32, (0, 2, 1)))


class Variable:
    def __init__(self, code: Code, initial: Number) -> None:
        self._like, self._address = initial, code.stack(initial.value.type)
        self.set(initial)

    def get(self) -> Number:
        return self._like.like(self._like.code.builder.load(self._address))

    def set(self, x: Any) -> None:
        self._like.code.builder.store(self._like.code.alike(self._like, x)[1].value, self._address)


class Code:
    """One function that is being written. A `for` over one of its loops runs once, and writes it."""

    def __init__(self, module: ir.Module, name: str, type: ir.FunctionType, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.function = ir.Function(module, type, name)
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))

    def number(self, x: Any, dtype: Any = INT64, lanes: int = 1) -> Number:
        if isinstance(x, Number):
            return x.spread(max(lanes, x.lanes))
        item = np.array(x, dtype).item()
        item = int(item) if isinstance(item, bool) else item
        value = llvm_type(dtype := np.dtype(dtype), lanes)(item if lanes == 1 else [item] * lanes)
        return Number(self, value, dtype)

    def alike(self, *xs: Any, lanes: int = 1) -> list[Number]:
        """As numbers of one dtype and one number of lanes."""
        numbers = [x for x in xs if isinstance(x, Number)]
        dtype, lanes = (
            numbers[0].dtype if numbers else INT64,
            max([lanes, *(x.lanes for x in numbers)]),
        )
        return [self.number(x, dtype, lanes) for x in xs]

    def pointer(self, address: Number, dtype: DType = INT64) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.value, POINTER), dtype)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        module, type = self.function.module, ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(module.globals.get(name) or ir.Function(module, type, name), args)

    def stack(self, type: Any) -> Any:
        return self._entry.alloca(type)

    def array(self, dtype: DType, count: int) -> Pointer:
        """Uninitialised, on the stack."""
        address = self.stack(ir.ArrayType(llvm_type(dtype), count))
        address.type = POINTER
        return Pointer(self, address, dtype)

    def variable(self, initial: Any, dtype: Any = INT64, lanes: int = 1) -> Variable:
        return Variable(self, self.number(initial, dtype, lanes))

    def when(self, condition: Number) -> Any:
        return self.builder.if_then(condition.value)

    def either(self, condition: Number) -> Iterator[bool]:
        """Yields True for the branch in which `condition` holds, and then False for the other."""
        with self.builder.if_else(condition.value) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    @contextmanager
    def repeat(self, condition: Callable[[], Number]) -> Iterator[None]:
        b = self.builder
        test, body, end = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        b.cbranch(condition().value, body, end)
        b.position_at_end(body)
        yield
        b.branch(test)
        b.position_at_end(end)

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Number]:
        index = self.variable(start)
        with self.repeat(lambda: index.get() < stop):
            yield (current := index.get())
            index.set(current + step)

    def mask(self, count: Any) -> Number:
        """True in the first `count` lanes."""
        positions = Number(
            self, ir.VectorType(_I32, self.lanes)(list(range(self.lanes))), np.dtype("i4")
        )
        return positions < self.number(count).smaller(self.lanes).astype(np.int32)

    def vectors(self, start: Any, stop: Any) -> Iterator[tuple[Number, Number | None]]:
        """The start of each whole vector in a range, and then that of what is left, with its mask."""
        rest = stop - ((self.number(stop) - start) & (self.lanes - 1))
        for index in self.range(start, rest, self.lanes):
            yield index, None
        with self.when(rest < stop):
            yield rest, self.mask(stop - rest)


def offsets(
    index: Number, sizes: Sequence[Number], strides: Sequence[Sequence[Number]]
) -> list[Any]:
    """Where position `index` of a row-major walk over `sizes` lies, by each of `strides`."""
    totals: list[Any] = [0] * len(strides)
    for axis in reversed(range(len(sizes))):
        index, position = (index // sizes[axis], index % sizes[axis]) if axis else (index, index)
        totals = [
            total + position * steps[axis] for total, steps in zip(totals, strides, strict=True)
        ]
    return totals


def ceil_div(a: Any, b: Any) -> Any:
    """For numbers or sizes that are not negative."""
    return (a + (b - 1)) // b
