"""CTC decoding."""

from __future__ import annotations

from graphferry import ops
from graphferry.exporter.tensorflow.nodes import exports, node
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import INT32, INT64


@exports(ops.ctc_beam_search)
def ctc_beam_search(
    logits: Value, lengths: Value, width: int, paths: int, merge_repeated: bool
) -> tuple[Value, Value]:
    """TensorFlow gives a sparse tensor for each path: all the indices, the values, the shapes."""
    parts = [TensorType(INT64, shape) for shape in [(None, 2), (None,), (2,)] for _ in range(paths)]
    *sparse, scores = node(
        "CTCBeamSearchDecoder",
        logits,
        ops.cast(lengths, INT32),
        result=[*parts, TensorType(logits.dtype, (None, paths))],
        beam_width=width,
        top_paths=paths,
        merge_repeated=merge_repeated,
    )
    blank = ops.broadcast_to(ops.constant(-1, INT64), [ops.size_of(logits, n) for n in (1, 0)])
    dense = [ops.scatter_nd(blank, sparse[path], sparse[paths + path]) for path in range(paths)]
    return ops.stack(dense), scores
