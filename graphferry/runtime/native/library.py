"""Compiling functions, keeping them on disk, and loading them into this process."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs
from llvmlite import binding, ir

from graphferry.runtime import series
from graphferry.runtime.native.target import Target

Writer = Callable[[ir.Module, str, Target], None]
"""Adds a function of that name to the module."""
_DIGEST_BYTES = 32
_lock = threading.Lock()
_addresses: dict[tuple[str, Target], int] = {}


def address_of(identity: str, write: Writer, target: Target) -> int:
    """The address of the function that `write` makes. `identity` says all that it depends on."""
    with _lock:
        if (identity, target) not in _addresses:
            name = "f" + hashlib.sha256(f"{_version()}{target}{identity}".encode()).hexdigest()[:32]
            folder = _private_folder()
            if (code := folder and _read(folder / name)) is None:
                code = compile_object(write, name, target)
                if folder:
                    _write(folder / name, code)
            engine = _engine(target)
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[identity, target] = engine.get_function_address(name)
        return _addresses[identity, target]


def compile_object(write: Writer, name: str, target: Target) -> bytes:
    module, machine = ir.Module(), _machine(target)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    write(module, name, target)
    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.verify()
    # The kernels are written as vector code, and are unrolled as far as they should be.
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def _machine(target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


@cache
def _engine(target: Target) -> Any:
    """It is never freed, since the pool's threads run its code until the process ends."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(target))
    engine._dispose = lambda: None
    return engine


@cache
def _version() -> str:
    """Changes with anything that writes or compiles code."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(series.__file__)]
    return (
        llvmlite.__version__ + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    )


def _private_folder() -> Path | None:
    """The cache, unless it cannot be made or someone else could put code in it."""
    folder = Path(
        os.environ.get("GRAPHFERRY_CACHE") or platformdirs.user_cache_dir("graphferry"), "kernels"
    )
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder
    return None


def _is_private(status: os.stat_result) -> bool:
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _read(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    with suppress(OSError), path.open("rb") as file:
        digest, code = file.read(_DIGEST_BYTES), file.read()
        if _is_private(os.fstat(file.fileno())) and digest == hashlib.sha256(code).digest():
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    """Where that fails, the next process compiles the code again."""
    with suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        Path(file.name).replace(path)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
