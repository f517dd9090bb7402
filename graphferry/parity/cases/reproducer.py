"""Saving the node that is at fault as a case of its own."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from graphferry.graph.types import type_of
from graphferry.importer.request import Request
from graphferry.importer.tensorflow.extraction import isolate
from graphferry.parity.cases.folders import write_case
from graphferry.parity.references.runners import Imported, session_job
from graphferry.parity.references.tracing import Trace


def save_reproducer(
    folder: Path,
    model: Imported,
    trace: Trace,
    name: str,
    feeds: Mapping[str, Any],
    reference: Mapping[str, Any],
) -> None:
    """Write the node that computes `name`, with the reference's inputs and result for it."""
    tensor, expected = trace.tensors[name], {name: reference[name]}
    job = session_job(model, trace) if model.source.framework == "tensorflow" else None
    known = {**model.request.fixed, **(job.fixed if job else {}), **feeds, **reference}
    if job:
        known |= {job.inputs[key]: data for key, data in feeds.items() if key in job.inputs}
    # Constants stay in the model, since many ops need theirs before the run.
    constants = {n for n, t in trace.tensors.items() if t.op_type in ("Const", "Constant")}
    fed = {read: known[read] for read in tensor.reads if read in known and read not in constants}
    if job:
        graph, fed = isolate(job.graph_def, name, fed)
        write_case(folder, "model.pb", graph.SerializeToString(), fed, expected)
        return
    from graphferry.formats.onnx.writing import write_model

    types = {read: type_of(data) for read, data in fed.items()}
    request = Request([name], cast(Any, types), overrides=model.request.overrides)
    proto, _ = cast(Any, model.source).extract(request, model.source.translate(request))
    write_case(folder, "model.onnx", partial(write_model, proto), fed, expected)
