"""What an ONNX model says about itself: its doc strings, properties, domain and version."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from graphferry.graph.program import Metadata


def read_metadata(model: Any) -> Metadata:
    return Metadata(
        doc=_text(model.doc_string),
        domain=_text(model.domain),
        version=model.model_version,
        properties={_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        graph_name=_text(model.graph.name),
        graph_doc=_text(model.graph.doc_string),
        input_docs=_docs(model.graph.input),
        output_docs=_docs(model.graph.output),
    )


def write_metadata(model: Any, metadata: Metadata, renamed_outputs: Mapping[str, str]) -> None:
    """Add `metadata` to a `model` whose inputs and outputs are in place."""
    graph = model.graph
    _set(model, doc_string=metadata.doc, domain=metadata.domain, model_version=metadata.version)
    _set(graph, name=metadata.graph_name, doc_string=metadata.graph_doc)
    for key, value in metadata.properties.items():
        model.metadata_props.add(key=key, value=value)
    output_docs = dict(metadata.output_docs)
    for name in metadata.class_labels:
        output_docs[name] = f"{output_docs.get(name, '')}\n{metadata.class_note(name)}".lstrip()
    output_docs = {renamed_outputs.get(n, n): doc for n, doc in output_docs.items()}
    for infos, docs in ((graph.input, metadata.input_docs), (graph.output, output_docs)):
        for info in infos:
            _set(info, doc_string=docs.get(info.name))


def _set(message: Any, **fields: Any) -> None:
    for name, value in fields.items():
        if value:
            setattr(message, name, value)


def _docs(infos: Iterable[Any]) -> dict[str, str]:
    return {_text(info.name): _text(info.doc_string) for info in infos if info.doc_string}


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8, and will not write one."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text
