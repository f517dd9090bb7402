"""Running a model over big inputs, a batch at a time, in a way that can be resumed."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.api.model import Model
from graphferry.api.pickling import encoded
from graphferry.batches.facts import Trial
from graphferry.batches.independence import TRIAL_ROWS, Proof, prove_independent
from graphferry.batches.inputs import Inputs, Shard, open_inputs, require_alike
from graphferry.batches.outputs import Parts, comment_of, digest
from graphferry.batches.work import Compute, Part, Work
from graphferry.errors import GraphFerryError, counted
from graphferry.graph import Op
from graphferry.graph.dtypes import Array

_PARTS_PER_SHARD = 64
_PART_BYTES = 2**22
"""Small batches are grouped into parts, as far as these two allow."""


class Summary(NamedTuple):
    files: list[Path]
    rows: int
    reused_rows: int
    """Those that an earlier run had finished."""


def run_batches(
    model: Model,
    inputs: Any,
    output: str | os.PathLike[str],
    batch_size: int,
    *,
    whole: Collection[str] = (),
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Summary:
    """Run `model` on `batch_size` rows at a time, and write the results to `output`.

    `inputs` is an array, a file or a folder of .npy shards, or a mapping or list of pairs of names
    and those. `output` is an .npz file, or a folder that gets one for each shard. The inputs named
    in `whole` are never split. `workers` starts a local Dask cluster, and `scheduler` is the address
    of a running one. `progress` is told the rows that are done, and the rows in all.
    """
    _check_options(batch_size, workers, scheduler)
    if isinstance(inputs, Mapping):
        inputs = list(inputs.items())
    given = inputs if isinstance(inputs, list | tuple) else [(None, inputs)]
    opened = open_inputs(model, given, [whole] if isinstance(whole, str) else whole)
    output = Path(output)
    is_folder = output.suffix.lower() != ".npz"
    files = _files(opened, output, is_folder)
    existing = [path for path in (output, *(file.path for file in files)) if path.exists()]
    for _, path in given:
        if isinstance(path, str | os.PathLike) and any(old.samefile(path) for old in existing):
            raise GraphFerryError(f"the results would overwrite the input {path}")
    work = Work(model, opened.whole, batch_size)
    with model.limits.applied():
        proofs = _proofs(work, opened)
    examples = {shapes: proof.results for shapes, proof in proofs.items()}
    guarded = {shapes: proof.guarded for shapes, proof in proofs.items() if proof.guarded}
    work = replace(work, guarded=guarded)
    with _computing(work, scheduler, workers) as compute:
        job = _Job(work, examples, Parts(output, is_folder), is_folder, progress)
        return job.run(files, compute)


def _check_options(batch_size: int, workers: int | None, scheduler: str | None) -> None:
    for name, number in {"batch_size": batch_size, "workers": workers}.items():
        if not (isinstance(number, int) and number > 0) and (name, number) != ("workers", None):
            raise GraphFerryError(f"{name} must be a whole number of 1 or more, got {number!r}")
    if workers and scheduler is not None:
        raise GraphFerryError("give --workers for a local cluster or --scheduler, not both")
    if (workers or scheduler is not None) and importlib.util.find_spec("distributed") is None:
        raise GraphFerryError("--workers and --scheduler need Dask: pip install 'graphferry[dask]'")


def _computing(
    work: Work, scheduler: str | None, workers: int | None
) -> AbstractContextManager[Compute]:
    if scheduler is None and workers is None:
        return nullcontext(partial(map, work))
    from graphferry.batches.cluster import on_cluster

    return on_cluster(work, scheduler, workers)


@dataclass(eq=False)
class _File:
    """A result, with the shards that go into it."""

    path: Path
    shards: Sequence[Shard]
    keys: list[str] = field(default_factory=list)
    awaited: int = 1
    """Its parts that are being computed, and one more until all of them have been listed."""


def _files(inputs: Inputs, output: Path, is_folder: bool) -> list[_File]:
    if not is_folder:
        require_alike(shards := [shard for shard in inputs.shards if shard.rows])
        return [_File(output, shards)]
    if not inputs.has_folder or output.suffix.lower() == ".npy":
        raise GraphFerryError(
            "-o takes an .npz file, or a folder if an input is a folder of shards"
        )
    files: dict[str, _File] = {}
    for shard in inputs.shards:
        path = output / Path(shard.name).with_suffix(".npz")
        file = files.setdefault(path.name.casefold(), _File(path, [shard]))
        if (other := file.shards[0]) is not shard:
            raise GraphFerryError(
                f"{other.name} and {shard.name} would both give {path}; rename one"
            )
    return list(files.values())


Examples = Mapping[Any, Mapping[str, Array]]
"""For each shape that the rows of the inputs have, the results of one such row."""


def _proofs(work: Work, inputs: Inputs) -> dict[Any, Proof]:
    """One for each shape that the rows of the inputs have."""
    size, fixed = work.batch_size, inputs.fixed_rows
    groups: dict[Any, list[Shard]] = {}
    for shard in inputs.shards:
        if fixed and (size != fixed or shard.rows % fixed):
            raise GraphFerryError(
                f"the model takes exactly {counted(fixed, 'row')} at a time, so "
                + (
                    f"it needs --batch-size {fixed}"
                    if size != fixed
                    else f"it cannot take the last {shard.rows % fixed} of {shard.name}"
                )
            )
        if shard.rows:
            groups.setdefault(shard.row_shapes, []).append(shard)
    proofs = {}
    for row_shapes, shards in groups.items():
        counts = [shard.rows for shard in shards]
        sizes = {sum(counts), *counts, *(min(n, size) for n in counts), *(n % size for n in counts)}
        trial = Trial(fixed, [], {}) if fixed else Trial(TRIAL_ROWS, sorted(sizes - {0}), {})
        feeds = shards[0].read(np.arange(trial.rows) % shards[0].rows)
        proofs[row_shapes] = prove_independent(work.model, {**work.whole, **feeds}, feeds, trial)
    return proofs


def _identity(work: Work) -> str:
    """A digest of all that decides the results, other than the rows."""
    program = work.model.program
    ours = {op for op in vars(ops).values() if isinstance(op, Op)}
    if any(node.op not in ours for node in program.graph.walk()):
        # The code of a user's op may have changed in any way since the last run.
        return uuid.uuid4().hex
    settings = [importlib.metadata.version("graphferry"), work.model.executor.jit, work.batch_size]
    return digest(settings, *encoded(program), dict(work.whole))


class _Job:
    def __init__(
        self,
        work: Work,
        examples: Examples,
        parts: Parts,
        stamps: bool,
        progress: Callable[[int, int], None],
    ) -> None:
        self._work, self._examples, self._parts = work, examples, parts
        self._stamps, self._progress = stamps, progress
        self._identity = _identity(work)
        self._awaited: dict[str, tuple[_File, int]] = {}
        self._total = self._done = self._reused = 0

    def run(self, files: Sequence[_File], compute: Compute) -> Summary:
        self._total = sum(shard.rows for file in files for shard in file.shards)
        self._advance(0)
        for key, results in compute(part for file in files for part in self._missing(file)):
            self._parts.add(key, results)
            file, rows = self._awaited.pop(key)
            self._advance(rows)
            self._settle(file)
        self._parts.remove()
        return Summary([file.path for file in files], self._total, self._reused)

    def _advance(self, rows: int, reused: bool = False) -> None:
        self._done += rows
        self._reused += rows * reused
        self._progress(self._done, self._total)

    def _missing(self, file: _File) -> Iterator[Part]:
        """The parts of `file` that no earlier run has finished."""
        stamp = comment_of(file.path) if self._stamps else None
        if stamp and stamp == self._stamp([part.key for part in self._split(file)]):
            self._advance(sum(shard.rows for shard in file.shards), reused=True)
            return
        for part in self._split(file):
            file.keys.append(part.key)
            if self._parts.has(part.key):
                self._advance(len(part.rows), reused=True)
            else:
                file.awaited += 1
                self._awaited[part.key] = file, len(part.rows)
                yield part
        self._settle(file)

    def _stamp(self, keys: Sequence[str]) -> bytes:
        return f"graphferry {digest(self._identity, *keys)}".encode() if self._stamps else b""

    def _settle(self, file: _File) -> None:
        file.awaited -= 1
        if file.awaited:
            return
        stamp = self._stamp(file.keys)
        if not file.keys:
            example = next(iter(self._examples.values()))
            self._parts.add("empty", {name: y[:0] for name, y in example.items()})
        self._parts.join(file.keys or ["empty"], file.path, stamp)
        file.keys.clear()

    def _split(self, file: _File) -> Iterator[Part]:
        size = self._work.batch_size
        for shard in filter(lambda shard: shard.rows, file.shards):
            example = self._examples[shard.row_shapes]
            row_bytes = sum(x.nbytes for x in (*shard.read(range(1)).values(), *example.values()))
            most = min(shard.rows // _PARTS_PER_SHARD, _PART_BYTES // max(row_bytes, 1))
            step = max(most // size, 1) * size
            for start in range(0, shard.rows, step):
                rows = range(start, min(start + step, shard.rows))
                feeds = shard.read(rows)
                key = digest(self._identity, shard.name, start, feeds)
                yield Part(key, shard.name, rows, feeds, {n: y.shape for n, y in example.items()})
