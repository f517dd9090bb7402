"""The names and types under which an ONNX model takes its inputs and gives its outputs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx

from graphferry.errors import GraphFerryError
from graphferry.exporter.onnx.encoding import Encoder, declare
from graphferry.exporter.onnx.target import OPTIONAL_OPSET, OpsetTooOld
from graphferry.exporter.options import Written
from graphferry.exporter.targets import end_refusal
from graphferry.formats.onnx.tensors import decode_type
from graphferry.graph import Graph, OptionalType, Program, TensorType, Type, Value, rewrite
from graphferry.graph.dtypes import Array
from graphferry.graph.types import compatible, tensor_type, type_of, unlabelled
from graphferry.passes.ranks import with_inferred_ranks


def with_declarable_inputs(program: Program) -> Program:
    """`program` with a label for each open input size, which inference takes to the outputs.

    An input's open rank becomes that which its readers need, or else that of its default.
    """
    program = replace(program, graph=with_inferred_ranks(program.graph))
    saved = {**program.defaults, **program.state}

    def ranked(name: str, x: Value) -> Type:
        if not isinstance(x.type, TensorType) or x.shape is not None:
            return x.type
        return TensorType(x.dtype, (None,) * saved[name].ndim) if name in saved else x.type

    names, given = (*program.inputs, *program.state), [x.type for x in program.graph.inputs]
    taken = _labels_in(given)
    types = [
        _labelled(name, ranked(name, x), taken)
        for name, x in zip(names, program.graph.inputs, strict=True)
    ]
    if list(map(repr, types)) == list(map(repr, given)):
        return program
    return replace(program, graph=rewrite(program.graph, input_types=types))


def is_passable(type: Type) -> bool:
    """Whether onnxruntime's Python interface has the dtype: it lacks those that NumPy lacks."""
    return tensor_type(type).dtype.isbuiltin != 2


def check_ends(program: Program) -> None:
    """onnxruntime would load such a file, and then fail to run it or give raw bytes for floats."""
    names = (*program.inputs, *program.state, *program.outputs, *program.state)
    for name, x in zip(names, (*program.graph.inputs, *program.graph.outputs), strict=True):
        if not is_passable(x.type):
            raise end_refusal(
                f"{name!r} is {x.type}, which onnxruntime cannot pass as an array; "
                "choose other tensors with --output and --cut, or write .ferry. "
                "To write it for another runtime, name that runtime's opset with --opset",
                program,
                is_passable,
            )


def fill_model(model: Any, program: Program, graph: Graph) -> tuple[dict[str, Array], Written]:
    """Put the native `graph` of `program` in `model`, but for the weights that are returned.

    A tensor at a model's ends must declare its rank, but an optional one need not. So an end whose
    rank is open is declared optional, which onnxruntime takes and gives as a plain array.
    """
    opset = model.opset_import[0].version
    encoder = Encoder(model.graph, [*program.inputs, *program.outputs], opset)
    states = [encoder.fresh(name) for name in program.state]
    fed = dict(zip([*program.inputs, *states], graph.inputs, strict=True))
    # In ONNX one name is one value, while a signature's inputs and outputs are named apart.
    renamed = {
        name: encoder.fresh(f"{name}_output")
        for name, y in zip(program.outputs, graph.outputs, strict=False)
        if fed.get(name, y) is not y
    }
    outputs = [renamed.get(name, name) for name in program.outputs]
    outputs += [encoder.fresh(f"{name}_next") for name in states]
    results = zip(outputs, program.graph.outputs, graph.outputs, strict=True)
    types = {name: x.type for name, x in fed.items()}
    types |= {name: _best(old.type, y.type) for name, old, y in results if name not in fed}
    inner = {name: encoder.fresh(f"{name}/tensor") for name in types if _lacks_rank(types[name])}

    saved = (*program.defaults.items(), *zip(states, program.state.values(), strict=True))
    for name, array in saved:
        if name in fed:
            encoder.store(name, array)
    labels = _labels_in(types.values())
    for name in fed:
        if name in inner:
            encoder.link("OptionalGetElement", name, inner[name])
            types[name] = OptionalType(types[name])
        model.graph.input.append(declare(name, types[name]))
    encoder.fill(model.graph, graph, *([inner.get(n, n) for n in ends] for ends in (fed, outputs)))

    unranked = {inner[name]: types[name] for name in inner if name not in fed}
    inferred = _inferred(model, encoder.weights, unranked) if unranked else {}
    for name in outputs:
        if name in inner and name not in fed:
            found = inferred.get(inner[name])
            encoder.link("Identity" if found else "Optional", inner[name], name)
            types[name] = found or OptionalType(types[name])
        model.graph.output.append(declare(name, _labelled(name, types[name], labels)))
    notes = [
        f"output {old!r} is named {new!r}, since an input has its name"
        for old, new in renamed.items()
    ]
    if wrapped := [repr(name) for name in inner if isinstance(types[name], OptionalType)]:
        if opset < OPTIONAL_OPSET:
            refusal = GraphFerryError(
                f"opset {opset} must declare the rank of each input and output, which is open for "
                f"{', '.join(wrapped)}; giving the inputs' shapes with --shape may settle it"
            )
            raise OpsetTooOld(refusal, OPTIONAL_OPSET)
        notes.append(
            f"declared as optional tensors, since their ranks are open: {', '.join(wrapped)}. "
            "For plain tensors, which more runtimes take, give the inputs' shapes with --shape"
        )
    carried = dict(zip(outputs[len(program.outputs) :], states, strict=True))
    return encoder.weights, Written(renamed_outputs=renamed, carried=carried, notes=notes)


def _inferred(
    model: Any, weights: Mapping[str, Array], unranked: Mapping[str, Type]
) -> dict[str, Type]:
    """The types of those values whose ranks ONNX's own inference finds."""
    model.graph.value_info.extend(declare(name, type_of(x)) for name, x in weights.items())
    model.graph.output.extend(map(declare, unranked, unranked.values()))
    outputs = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output
    del model.graph.output[:], model.graph.value_info[:]
    found = {y.name: decode_type(y.type) for y in outputs}
    return {name: unlabelled(t) for name, t in found.items() if t and not _lacks_rank(t)}


def _lacks_rank(type: Type) -> bool:
    return isinstance(type, TensorType) and type.shape is None


def _best(declared: Type, found: Type) -> Type:
    """The sizes that either knows, and the inferred labels of the others."""
    if not isinstance(declared, TensorType) or not isinstance(found, TensorType):
        return unlabelled(found)
    if declared.labelled_shape is None or not compatible(declared.shape, found.shape):
        return unlabelled(found)
    sizes = found.shape or declared.shape or ()
    pairs = zip(declared.labelled_shape, sizes, strict=True)
    return TensorType(found.dtype, [label if n is None else n for label, n in pairs])


def _labels_in(types: Iterable[Type]) -> set[str]:
    return {label for type in types for label in tensor_type(type).dim_names or () if label}


def _labelled(name: str, type: Type, taken: set[str]) -> Type:
    """Each new label is unique, since a runtime takes sizes of one label to be equal."""
    if not isinstance(type, TensorType) or type.labelled_shape is None:
        return type
    stem, shape = re.sub(r"\W|^(?=\d)", "_", name.removesuffix(":0"), flags=re.ASCII), []
    for axis, size in enumerate(type.labelled_shape):
        if size is None:
            size = f"{stem}_dim{axis}"
            while size in taken:
                size += "_"
        taken.add(str(size))
        shape.append(size)
    return TensorType(type.dtype, shape)
