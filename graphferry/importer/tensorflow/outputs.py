"""Guessing which tensors of a GraphDef, which does not say, are its outputs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from graphferry.errors import GraphFerryError
from graphferry.importer.ordering import dependency_order
from graphferry.importer.tensorflow.frames import EXITS, NEXT_ITERATIONS, Structure
from graphferry.importer.tensorflow.nodes import (
    CONTROL,
    PLACEHOLDERS,
    Body,
    Edge,
    SourceNode,
    downstream,
)

_INPUT_OP = re.compile(r"Placeholder|IteratorGetNext|QueueDequeue")
_CHORE_OP = re.compile(
    r"Assert|Assign|Save|Restore|Variable|.*Initialize|LookupTableImport|.*Iterator(?!GetNext)"
    r"|Queue(Size|Enqueue|Close)"
)
_LAYER_OP = re.compile(r".*(MatMul|Conv|Einsum)")
_OPTIMISER_OP = re.compile(r"(Resource)?(Sparse)?(Accumulator)?Apply[A-Z]")
_TRAINING_OP = re.compile(rf"{_OPTIMISER_OP.pattern}|.*Summary(V2)?$|.*Allreduce")
_UPDATE_OP = re.compile(rf"{_OPTIMISER_OP.pattern}|Assign|(Resource)?Scatter(?!Nd$)|.*Allreduce")
_GRADIENT_SCOPE = re.compile(r"(.*?/)??(gradients|gradient_tape)(_\d+)?/")
_CHORE_SCOPE = re.compile(r"(.*?/)??(save|report_uninitialized\w*)(_\d+)?/")
_FILE_NAME = re.compile(r"(^|/)(saver_filename|save(_\d+)?/\w+)$")
_SAVER_OP = re.compile(r"(Save|Restore)(V2|Slices?)?|MergeV2Checkpoints|ShardedFilename")
_LOWERING_LEFTOVER = re.compile(r"/_\d+$")
_OUTPUT_WORD = re.compile(r"out|pred|prob|logit|score|softmax|class|detect|embed|identity", re.I)
_TRAINING_WORD = re.compile(r"loss|cost|accuracy|entropy", re.I)


def likely_outputs(body: Body) -> list[Edge]:
    """The results that nothing else uses, but for savers, optimisers and asserts; best first."""
    readers: dict[str, list[SourceNode]] = defaultdict(list)
    for node in body:
        for edge in node.edges:
            readers[edge.node].append(node)
    _refuse_closed_cycle(body, readers)
    training = _training(body)

    def is_loose_end(node: SourceNode) -> bool:
        # An optimiser is the last reader of a gradient, as an assert is of its condition.
        users = [n for n in readers[node.name] if n.name not in training or "Apply" in n.op]
        return all(user.op == "NoOp" for user in users)

    model = [n for n in body if n.name not in training and not _LOWERING_LEFTOVER.search(n.name)]
    results = [n for n in model if is_loose_end(n) and not _CHORE_OP.match(n.op) and _ports(n)]
    structure = Structure(body, body.prune([Edge(node.name, 0) for node in results], ()), ())
    results = [node for node in results if structure.has_one_value(Edge(node.name, 0))]
    fed = downstream(body, {node.name for node in body if _INPUT_OP.match(node.op)})
    computed = [node for node in results if node.op not in (*PLACEHOLDERS, "Const")]
    results = [node for node in computed if node.name in fed] or computed or results
    if any(map(_measures_error, results)):
        # The prediction is then no loose end: it is an activation after the last layer.
        hidden = _upstream(body, (n for n in model if _LAYER_OP.match(n.op)))
        hidden |= _upstream(body, (n for n in results if not _measures_error(n)))
        measured = _upstream(body, results) - hidden - {node.name for node in results}
        results += [n for n in model if n.op in ("Softmax", "Sigmoid") and n.name in measured]
    results.sort(key=lambda n: (_measures_error(n), not _OUTPUT_WORD.search(n.name), n.op in EXITS))
    return [Edge(node.name, port) for node in results for port in _ports(node)]


def _training(body: Body) -> set[str]:
    """The nodes that train, log or save the model.

    Gradients count only if they update something. Others, as of a saliency map, lead to outputs.
    """
    chores = {node.name for node in body if _CHORE_SCOPE.match(node.name)}
    # A layer may be called "save" too, but a saver reads none of the model's inputs.
    chores -= downstream(body, {node.name for node in body if _INPUT_OP.match(node.op)} - chores)
    roots = chores | _savers(body) | {node.name for node in body if _TRAINING_OP.match(node.op)}
    scopes: dict[str, set[str]] = defaultdict(set)
    for node in body:
        if scope := _GRADIENT_SCOPE.match(node.name):
            scopes[scope[0]].add(node.name)
    updating = _upstream(body, (node for node in body if _UPDATE_OP.match(node.op)))
    roots.update(name for names in scopes.values() if names & updating for name in names)
    return downstream(body, roots)


def without_savers(body: Body) -> list[SourceNode]:
    """All but the nodes that save and restore variables, and those that only these need."""
    saving = _upstream(body, (body.nodes[name] for name in _savers(body)))
    needed = _upstream(body, (n for n in body if n.name not in saving and n.op != "NoOp"))
    idle = (n for n in body if n.op == "NoOp" and n.name not in saving)
    needed |= {n.name for n in idle if not _CHORE_SCOPE.match(n.name)}
    return [node for node in body if node.name in needed]


def _savers(body: Body) -> set[str]:
    """The save and restore ops, the calls that hold them, and the nodes that take their results."""
    library = body.library
    roots = {
        n.name for n in body if any(_SAVER_OP.fullmatch(m.op) for m in library.with_callees([n]))
    }
    if not roots:
        return roots
    inputs = {n.name for n in body if _INPUT_OP.match(n.op) and not _FILE_NAME.search(n.name)}
    # What the model's own inputs reach is part of the model, whatever else it reads.
    return downstream(body, roots) - downstream(body, inputs)


def refuse_cut_short(body: Body) -> None:
    """For a file that lacks the version which TensorFlow writes last.

    A GraphDef that is cut between two nodes still parses. What can give it away is that it ends
    with an operand, and without the node that was to read it.
    """
    *_, last = body
    weight = body.nodes.get(last.name.removesuffix("/read"), last)
    is_operand = last.op in PLACEHOLDERS or weight.op == "Const"
    if is_operand and not any(edge.node == last.name for node in body for edge in node.edges):
        raise GraphFerryError(
            f"the file seems to be truncated: it ends with {last.name!r}, which nothing reads. "
            "If it is whole, name its outputs with --output"
        )


def _refuse_closed_cycle(body: Body, readers: Mapping[str, Sequence[SourceNode]]) -> None:
    """A cycle that leads to no loose end has swallowed an output. Loops have cycles of their own."""
    reached = _upstream(body, (node for node in body if node.name not in readers))
    dependency_order(
        (node for node in body if node.name not in reached),
        lambda node: () if node.op in NEXT_ITERATIONS else readers.get(node.name, ()),
    )


def _upstream(body: Body, nodes: Iterable[SourceNode]) -> set[str]:
    return {node.name for node in body.prune((Edge(n.name, CONTROL) for n in nodes), ())}


def _measures_error(node: SourceNode) -> bool:
    return bool(_TRAINING_WORD.search(node.name))


def _ports(node: SourceNode) -> list[int]:
    dtypes = node.output_dtypes()
    if dtypes is None or node.op.startswith(("FusedBatchNorm", "Merge", "RefMerge")):
        return [0]
    return [port for port, dtype in enumerate(dtypes) if not isinstance(dtype, str)]
