"""Flex operators: TensorFlow ops, whose options hold their NodeDef."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import flexbuffers

from graphferry.errors import GraphFerryError
from graphferry.importer.tflite.subgraphs import FLEX, Operator
from graphferry.mappings import tensorflow_table
from graphferry.mappings.table import OpMapping
from graphferry.mappings.tflite.site import Site


def flex_mapping(operator: Operator) -> OpMapping | None:
    op = operator.op.removeprefix(FLEX)
    if tensorflow_table().find(op) is None:
        return None

    def mapping(*inputs: Any, site: Site) -> list[Any]:
        from graphferry.importer.tensorflow.translation import call_node

        try:
            node_def = flexbuffers.GetRoot(operator.custom_options).AsVector[1].AsStringBytes
        except (struct.error, ValueError, TypeError, LookupError, OverflowError):
            raise GraphFerryError("its options do not hold a NodeDef") from None
        return call_node(op, bytes(node_def), inputs, site.name, site.store)

    return OpMapping(operator.op, mapping)
