"""Compiled kernels on disk: they are reused, and only if whole and the user's own."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from llvmlite import ir

from graphferry.runtime.native import library, target
from graphferry.runtime.native.code import WORD, Code

posix = pytest.mark.skipif(os.name != "posix", reason="it sets POSIX permissions")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """A function that loads a kernel as a new process would, and tells whether it was compiled."""
    monkeypatch.setenv("GRAPHFERRY_CACHE", str(tmp_path / "cache"))

    def load():
        written = []

        def write(module, name, target):
            written.append(name)
            Code(module, name, ir.FunctionType(WORD, []), target).builder.ret(WORD(42))

        monkeypatch.setattr(library, "_addresses", {})
        address = library.address_of("answer", write, target.host())
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == 42
        return bool(written)

    return load


def only_file(tmp_path):
    (path,) = (tmp_path / "cache" / "kernels").iterdir()
    return path


def test_a_kernel_is_compiled_once(compiles):
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"?"])
def test_a_damaged_file_is_replaced(compiles, tmp_path, damage):
    compiles()
    path = only_file(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@posix
def test_code_that_others_could_have_written_is_not_loaded(compiles, tmp_path):
    compiles()
    path = only_file(tmp_path)
    assert not (path.stat().st_mode | path.parent.stat().st_mode) & 0o077
    path.chmod(0o666)
    assert [compiles(), compiles()] == [True, False]
    path.parent.chmod(0o777)
    assert [compiles(), compiles()] == [True, True]


def test_jit_works_where_no_cache_can_be_written(compiles, tmp_path):
    (tmp_path / "cache").touch()
    assert [compiles(), compiles()] == [True, True]


def test_a_reader_never_sees_half_a_file(tmp_path):
    codes = [bytes([n]) * 200_000 for n in range(4)]
    library._write(path := tmp_path / "f", codes[0])

    def write_and_read(code):
        library._write(path, code)
        return library._read(path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, codes * 10)) <= set(codes)
    assert list(tmp_path.iterdir()) == [path]
