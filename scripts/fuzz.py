"""Damage models at random, and report what is not refused cleanly.

    python -m scripts.fuzz [CASE...] [--onnx-node-tests] [--seconds 240] [--seed 0] [--keep DIR]

A finding is an InternalError, an exception other than a GraphFerryError, a hang, exhausted memory,
or a changed result from a file that has checksums. The mutant behind each kind of finding is kept.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import graphferry as gf
from graphferry.api.array_files import read_npz
from graphferry.errors import suppress_refusal
from graphferry.formats.tensorflow.schema import message
from graphferry.graph.dtypes import as_dtype
from graphferry.graph.types import compatible
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request
from tests.robustness.mutation import (
    damage_ferry,
    damage_json,
    damaged_bytes,
    damaged_message,
    damaged_tflite,
    retyped_message,
    rewrite_keras_config,
)

MOST_SECONDS = 10
MOST_BYTES = 4 << 30
MESSAGES = {
    "model.pb": message("GraphDef"),
    "saved_model.pb": message("SavedModel"),
    "model.onnx": onnx.ModelProto,
}
MLIR_MAGIC = b"ML\xefR"
CHECKSUMMED = re.compile(r"\.(ferry|index|data-.*)")


class Hang(BaseException):
    pass


def _time_is_up(*_: Any) -> None:
    raise Hang


def model_in(case: Path) -> Path:
    return next(
        p
        for p in case.iterdir()
        if re.match(r"model\.(pb|json|onnx|tflite|keras|h5)|saved_|checkp", p.name)
    )


def loaded_for(model: Path, outputs: list[str]) -> gf.Model:
    """A case may give its inputs and outputs by position, as `#0`."""
    return gf.load(model, outputs=None if "#0" in outputs else outputs)


def results_of(model: Path, case: Path) -> dict[str, Any]:
    outputs = list(read_npz(case / "expected.npz"))
    loaded, feeds = loaded_for(model, outputs), read_npz(case / "inputs.npz")
    if "#0" in feeds:
        feeds = dict(zip(loaded.inputs, feeds.values(), strict=False))
    for name in feeds.keys() & loaded.inputs.keys():
        feeds[name] = fitted(feeds[name], loaded.inputs[name])
    return loaded.run(feeds, 0)


def fitted(feed: Any, type: Any) -> Any:
    """`feed` in the form that the mutant declares, so that it is not refused at the door."""
    if not isinstance(type, gf.TensorType) or not isinstance(feed, np.ndarray):
        return feed
    if type.shape is not None and not compatible(type.shape, feed.shape):
        shape = [1 if size is None else size for size in type.shape]
        feed = np.resize(feed, shape) if math.prod(filter(None, shape)) < 10**4 else feed
    if as_dtype(feed.dtype) != type.dtype:
        return np.full(feed.shape, b"1" if type.dtype.hasobject else 1, type.dtype)
    return feed


def mutate(model: Path, rng: random.Random) -> bool:
    """Damage one of the model's files, and tell whether a checksum should reveal it."""
    path = rng.choice(sorted(filter(Path.is_file, [model, *model.rglob("*")])))
    if path.suffix == ".ferry" and rng.random() < 0.9:
        damage_ferry(path, rng)
        return False
    if path.suffix in (".keras", ".h5") and rng.random() < 0.9:
        rewrite_keras_config(path, lambda config: damage_json(config, rng))
        return False
    content = path.read_bytes() or b"\0"
    kind = message("MetaGraphDef") if path.suffix == ".meta" else MESSAGES.get(path.name)
    if path.suffix == ".json" and rng.random() < 0.9:
        damage_json(document := json.loads(content), rng)
        content = json.dumps(document).encode()
    elif path.suffix == ".tflite":
        content = damaged_tflite(content, rng)
    elif (start := content.find(MLIR_MAGIC)) >= 0 and rng.random() < 0.5:
        # Bytes are changed in place, so that the damage lies in the module and not around it.
        changed = bytearray(content)
        changed[rng.randrange(start, min(start + 4096, len(content)))] = rng.randrange(256)
        content = bytes(changed)
    elif kind and rng.random() < 0.9:
        damaged = rng.choice([damaged_message, damaged_message, retyped_message])
        content = damaged(kind.FromString(content), rng).SerializeToString()
    else:
        content = damaged_bytes(content, rng)
    path.unlink()
    path.write_bytes(content)
    return bool(CHECKSUMMED.fullmatch(path.suffix))


def finding(error: BaseException) -> str:
    """The last line of graphferry that `error` passed, its class and, after a tab, its message."""
    while isinstance(error, gf.GraphFerryError) and error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    last = ([frame for frame in frames if "graphferry" in Path(frame.filename).parts] or frames)[-1]
    place = "/".join(Path(last.filename).parts[-2:])
    return f"{place}:{last.lineno} {type(error).__name__}\t{error!s:.160}"


def trial(case: Path, folder: Path, rng: random.Random) -> str:
    """The outcome for one mutant made in `folder`: "ran", "refused", or else a finding."""
    shutil.copytree(case, folder, copy_function=shutil.copyfile)
    model = model_in(folder)
    signal.alarm(MOST_SECONDS)
    try:
        if rng.random() < 0.25:
            with suppress_refusal():
                outputs = list(read_npz(case / "expected.npz"))
                loaded_for(model, outputs).save(folder / "model.ferry")
                model = folder / "model.ferry"
        is_checksummed = mutate(model, rng)
        with suppress_refusal():
            open_source(model).survey(Request())
        results = results_of(model, case)
        if is_checksummed:
            np.testing.assert_equal(results, results_of(model_in(case), case))
    except gf.GraphFerryError as error:
        is_finding = isinstance(error, gf.InternalError) or "out of memory" in str(error)
        return finding(error) if is_finding else "refused"
    except (Exception, Hang) as error:
        return finding(error)
    finally:
        signal.alarm(0)
    return "ran"


def onnx_node_cases(folder: Path) -> list[Path]:
    """The node tests that come with onnx, as case folders, if their inputs are plain arrays."""
    from onnx.backend.test.case.node import collect_testcases

    for test in () if folder.exists() else collect_testcases():
        graph, feeds = test.model.graph, test.data_sets[0][0]
        if all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biufc" for x in feeds):
            (case := folder / test.name).mkdir(parents=True)
            onnx.save(test.model, case / "model.onnx")
            names = (info.name for info in graph.input)
            np.savez(case / "inputs.npz", **dict(zip(names, feeds, strict=False)))
            np.savez(case / "expected.npz", **{info.name: 0 for info in graph.output})
    return sorted(folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path, metavar="CASE")
    parser.add_argument("--onnx-node-tests", action="store_true", help="damage those too")
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path("fuzz-findings"), metavar="DIR")
    args = parser.parse_args()
    cases = args.cases + (onnx_node_cases(args.keep / "onnx") if args.onnx_node_tests else [])
    if not cases:
        parser.error("give case folders, or --onnx-node-tests")

    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGALRM, _time_is_up)
    gf.LIMITS.loop_iterations = 1000
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + args.seconds
    while time.monotonic() < deadline:
        name = f"{args.seed}-{outcomes.total()}"
        rng = random.Random(name)
        with tempfile.TemporaryDirectory() as scratch:
            case = rng.choice(cases)
            kind, _, detail = trial(case, Path(scratch, name), rng).partition("\t")
            if kind not in ("ran", "refused", *outcomes):
                shutil.copytree(Path(scratch, name), args.keep / name, dirs_exist_ok=True)
                print(f"{name} ({case.name}) {kind}: {detail}", flush=True)
        outcomes[kind] += 1
    total, ran, refused = outcomes.total(), outcomes["ran"], outcomes["refused"]
    findings = total - ran - refused
    print(f"{total} mutants: {ran} ran, {refused} refused, {findings} findings")
    sys.exit(findings > 0)


if __name__ == "__main__":
    main()
