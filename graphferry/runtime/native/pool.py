"""The lasting threads that share native kernels. They never take the GIL.

A kernel's work is cut into parts. Each thread claims its own parts first and then any that are left,
so the caller never waits for a thread that has not started. A caller that finds the pool in use
computes all the parts itself. The result is the same either way.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from graphferry.graph.dtypes import INT64, Array, aligned_bytes
from graphferry.runtime.native.code import POINTER, VOID, WORD, Code, Number, Pointer
from graphferry.runtime.native.commands import KERNEL_TYPE
from graphferry.runtime.native.library import address_of
from graphferry.runtime.native.target import Target, host

MOST_THREADS = 256
_PARTS_PER_THREAD = 4
_PART_NANOSECONDS = 4000
"""Less work than this is not worth handing to another thread."""
_WAKING_NANOSECONDS = 100_000
"""A run with less work to share gains less by the other threads than it costs to wake them."""
_SPINS = 10_000
"""A thread looks so often for what it awaits, about a fifth of a millisecond, before it sleeps."""

# The state is an array of words. Those that different threads write are a cache line apart.
_LINE = 16
_OWNED, _PENDING, _FAILED, _ACQUIRE, _RELEASE = (line * _LINE for line in range(5))
_JOBS = 5 * _LINE
"""A count of the jobs, followed by the latest: kernel, arguments, addresses, parts and threads."""
_SEATS = 6 * _LINE
_ASLEEP, _LOCK, _NUMBER = range(3)
"""The words of each thread's seat. The caller has the first."""
_CLAIMS = _SEATS + MOST_THREADS * _LINE
"""For each part: the number of threads that may take it, or 0 once one has."""


class _PoolCode:
    def __init__(self, code: Code, state: Pointer) -> None:
        self.code, self.state = code, state

    def read(self, word: Any) -> Number:
        value = self.code.builder.load_atomic((self.state + word).value, "seq_cst", 8, typ=WORD)
        return Number(self.code, value, INT64)

    def change(self, how: str, word: Any, x: Any) -> Number:
        """Gives the old value."""
        args = (self.state + word).value, self.code.number(x).value
        return Number(self.code, self.code.builder.atomic_rmw(how, *args, "seq_cst"), INT64)

    def call(self, address: Number, type: ir.FunctionType, *args: Any) -> Number:
        function = self.code.builder.inttoptr(address.value, type.as_pointer())
        return Number(self.code, self.code.builder.call(function, args), INT64)

    def run_kernel(self, job: Sequence[Number], *numbers: Any) -> Number:
        pointers = (self.code.pointer(word).value for word in job[1:3])
        words = (self.code.number(x).value for x in numbers)
        return self.call(job[0], KERNEL_TYPE, *pointers, *words)

    def take_parts(self, thread: Number) -> None:
        """The job is read again after each claim: only then is it sure not to change."""
        code, (parts, threads) = self.code, (self.read(_JOBS + i).larger(1) for i in (4, 5))
        for turn in code.range(0, parts):
            part = (turn + thread * parts // threads) % parts
            claim = _CLAIMS + part * _LINE
            with code.when((allowed := self.read(claim)) > thread):
                args = (self.state + claim).value, allowed.value, WORD(0), "seq_cst"
                with code.builder.if_then(
                    code.builder.extract_value(code.builder.cmpxchg(*args), 1)
                ):
                    job = [self.state[_JOBS + i] for i in range(1, 5)]
                    with code.when(self.run_kernel(job, part, job[3], thread) != 0):
                        self.change("or", _FAILED, 1)
                    with code.when((self.change("sub", _PENDING, 1) == 1) & (thread != 0)):
                        self.wake(0)

    def wait(self, thread: Any, is_waiting: Callable[[], Number]) -> None:
        code, seat = self.code, _SEATS + thread * _LINE
        spins = code.variable(0)
        with code.repeat(is_waiting):
            self._pause()
            spins.set(spins.get() + 1)
            with code.when(spins.get() > _SPINS):
                self.change("xchg", seat + _ASLEEP, 1)
                # Whoever clears the flag in its place has released the lock, or is about to.
                sleeps = code.variable(is_waiting())
                with code.when(~sleeps.get()):
                    sleeps.set(self.change("xchg", seat + _ASLEEP, 0) == 0)
                with code.when(sleeps.get()):
                    type = ir.FunctionType(ir.IntType(32), [WORD, ir.IntType(32)])
                    self.call(
                        self.state[_ACQUIRE], type, self.state[seat + _LOCK].value, type.args[1](1)
                    )

    def wake(self, thread: Any) -> None:
        seat = _SEATS + thread * _LINE
        with (
            self.code.when(self.read(seat + _ASLEEP) != 0),
            self.code.when(self.change("xchg", seat + _ASLEEP, 0) != 0),
        ):
            self.call(
                self.state[_RELEASE], ir.FunctionType(VOID, [WORD]), self.state[seat + _LOCK].value
            )

    def _pause(self) -> None:
        if self.code.target.is_arm:
            self.code.call("llvm.aarch64.isb", VOID, ir.IntType(32)(15))
        elif self.code.target.has("sse2"):
            self.code.call("llvm.x86.sse2.pause", VOID)


def is_worth_waking(nanoseconds: Array, repeats: Array) -> bool:
    """Whether to use the pool for kernels that take so long, and are each run so often."""
    shared = nanoseconds * (nanoseconds >= 2 * _PART_NANOSECONDS)
    return bool(shared.dot(repeats.astype(float)) >= _WAKING_NANOSECONDS)


def run_shared(
    code: Code, state: Pointer, job: Sequence[Number], nanoseconds: Number, threads: Number
) -> Number:
    """Write the code that runs `job`, a kernel with its arguments and addresses. Give its status."""
    pool, status = _PoolCode(code, state), code.variable(0)
    parts = code.variable(1)
    is_large = (nanoseconds >= 2 * _PART_NANOSECONDS) & (threads > 1)
    with code.when(is_large), code.when(pool.change("xchg", _OWNED, 1) == 0):
        wanted = (nanoseconds // _PART_NANOSECONDS).smaller(threads * _PARTS_PER_THREAD)
        parts.set((wanted > threads).select(wanted // threads * threads, wanted))
    for is_alone in code.either((count := parts.get()) == 1):
        if is_alone:
            status.set(pool.run_kernel(job, 0, 1, 0))
            continue
        threads = threads.smaller(count)
        for word, x in enumerate([*job, count, threads], _JOBS + 1):
            state[word] = x
        pool.change("xchg", _PENDING, count)
        for part in code.range(0, count):
            pool.change("xchg", _CLAIMS + part * _LINE, threads)
        pool.change("add", _JOBS, 1)
        for thread in code.range(1, threads):
            pool.wake(thread)
        pool.take_parts(code.number(0))
        pool.wait(0, lambda: pool.read(_PENDING) != 0)
        status.set(pool.change("xchg", _FAILED, 0))
        pool.change("xchg", _OWNED, 0)
    return status.get()


def write_worker(module: ir.Module, name: str, target: Target) -> None:
    """The function of a thread, which is given its seat."""
    code = Code(module, name, ir.FunctionType(VOID, [POINTER]), target)
    seat = Pointer(code, code.function.args[0], INT64)
    thread = seat[_NUMBER]
    pool = _PoolCode(code, seat + (0 - _SEATS - thread * _LINE))
    with code.repeat(lambda: code.number(True, bool)):
        seen = pool.read(_JOBS)
        pool.take_parts(thread)
        pool.wait(thread, lambda: (pool.read(_JOBS) == seen) | (pool.read(_JOBS + 5) <= thread))
    code.builder.ret_void()


def _python_function(name: str, result: Any, *args: Any) -> Any:
    """Python's own portable locks and threads need no GIL, and so serve native code too."""
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


class _Pool:
    def __init__(self) -> None:
        words = _CLAIMS + MOST_THREADS * _PARTS_PER_THREAD * _LINE
        self._state = aligned_bytes(8 * words).view(INT64)
        # The threads outlive the interpreter's objects, so this one is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))
        self.address = self._state.ctypes.data
        self.reset()

    def reset(self) -> None:
        """Forget the threads, as a forked process must."""
        self.threads, self._lock = 0, threading.Lock()
        self._state[:] = 0
        for word, name in (
            (_ACQUIRE, "PyThread_acquire_lock"),
            (_RELEASE, "PyThread_release_lock"),
        ):
            self._state[word] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value

    def grow(self, threads: int) -> None:
        """If a thread cannot be started, the others take its parts."""
        address, number = ctypes.c_void_p, ctypes.c_int
        with self._lock:
            for thread in range(self.threads, threads):
                seat = _SEATS + thread * _LINE
                lock = _python_function("PyThread_allocate_lock", address)()
                _python_function("PyThread_acquire_lock", number, address, number)(lock, 1)
                self._state[seat + _LOCK], self._state[seat + _NUMBER] = lock, thread
                if thread:
                    start = _python_function(
                        "PyThread_start_new_thread", ctypes.c_ulong, address, address
                    )
                    start(address_of("worker", write_worker, host()), self.address + 8 * seat)
                self.threads = thread + 1


POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)
