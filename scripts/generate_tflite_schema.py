"""Write the schema through which graphferry reads and writes TFLite files.

Run it with the LiteRT release to follow: `python -m scripts.generate_tflite_schema`.

LiteRT ships its schema only as generated Python. That has every table, slot and default, but it
does not say which enum a field holds, or which options go with an operator. Those are listed here.
"""

from __future__ import annotations

import inspect
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as generated

PATH = Path(__file__).parent.parent / "graphferry" / "formats" / "tflite" / "schema.json"

# By a field's name, or by its table and name.
ENUM_OF_FIELD = {
    "TensorType": """Tensor.type VariantSubType.type in_data_type out_data_type output_type out_type
        idx_out_type key_dtype value_dtype quantized_bias_type""",
    "ActivationFunctionType": "fused_activation_function",
    "Padding": "Conv2DOptions.padding Conv3DOptions.padding DepthwiseConv2DOptions.padding "
    "Pool2DOptions.padding TransposeConvOptions.padding",
    "BuiltinOperator": "builtin_code",
    "CombinerType": "combiner",
    "CustomOptionsFormat": "custom_options_format composite_attributes_format",
    "DimensionType": "DimensionMetadata.format",
    "FullyConnectedOptionsWeightsFormat": "weights_format",
    "LSHProjectionType": "LSHProjectionOptions.type",
    "LSTMKernelType": "kernel_type",
    "MirrorPadMode": "MirrorPadOptions.mode",
    "ReduceWindowFunction": "reduce_function",
    "RngAlgorithm": "algorithm",
    "StablehloComparisonDirection": "comparison_direction",
    "StablehloComparisonType": "compare_type",
    "StablehloPrecisionConfig": "precision_config",
}
# Any other operator has the options of its own name, or none.
OPERATORS_OF_OPTIONS = {
    "Pool2DOptions": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "ReducerOptions": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "RandomOptions": "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL",
    "L2NormOptions": "L2_NORMALIZATION",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
}
CLASSES = dict(inspect.getmembers(generated, inspect.isclass))


def members(enum: type) -> dict[str, int]:
    return {name: code for name, code in vars(enum).items() if type(code) is int}


def describe_field(table: str, field: str, enums: dict[str, str]) -> dict[str, Any]:
    name = re.sub(r"(?<=.)([A-Z])", r"_\1", field).lower().replace("options2", "options_2")
    reader = inspect.getsource(getattr(CLASSES[table], field))
    offset = re.search(r"Offset\((\d+)\)", reader)
    assert offset
    described: dict[str, Any] = {"slot": int(offset[1]) // 2 - 2}
    if scalar := re.search(r"Get\(flatbuffers.number_types.(\w+)Flags", reader):
        described["type"] = scalar[1].lower()
    elif ".Union(" in reader:
        described["type"] = "union"
    elif ".String(" in reader:
        described["type"] = "string"
    else:
        described["type"] = re.findall(r"obj = (\w+)\(\)", reader)[0]
    if ".Vector(" in reader:
        described["vector"] = True
    elif scalar:
        described["default"] = getattr(CLASSES[table + "T"](), field[0].lower() + field[1:])
    unpacking = inspect.getsource(CLASSES[table + "T"]._UnPack)
    union = re.search(rf"(\w+)Creator\(self\.{field}\b", unpacking, re.IGNORECASE)
    if enum := union[1] if union else enums.get(f"{table}.{name}", enums.get(name)):
        described["enum"] = enum
    return {name: described}


def schema() -> dict[str, Any]:
    enum_of = {name: enum for enum, names in ENUM_OF_FIELD.items() for name in names.split()}
    enums = {name: members(each) for name, each in CLASSES.items() if members(each)}
    tables: dict[str, dict[str, Any]] = {name: {} for name in CLASSES if name + "T" in CLASSES}
    for table, fields in tables.items():
        for function in vars(generated):
            if function.startswith(table + "Add"):
                fields |= describe_field(table, function.removeprefix(table + "Add"), enum_of)
    used = {field.get("enum") for fields in tables.values() for field in fields.values()}
    assert not (unused := set(enums) - used), f"add {unused} to ENUM_OF_FIELD"
    by_name = {name.upper().removesuffix("OPTIONS"): name for name in tables if "Options" in name}
    options = {op: by_name.get(op.replace("_", "")) for op in enums["BuiltinOperator"]}
    options |= {op: name for name, ops in OPERATORS_OF_OPTIONS.items() for op in ops.split()}
    in_unions = {*enums["BuiltinOptions"], *enums["BuiltinOptions2"]} - {"NONE"}
    assert not (unused := in_unions - set(options.values())), f"no operator has {unused}"
    source = {"package": "ai-edge-litert", "version": version("ai-edge-litert")}
    return {"source": source, "enums": enums, "tables": tables, "options": options}


def as_text(schema: dict[str, Any]) -> str:
    """JSON with a line for each enum, table and operator, so that a new release is a short diff."""
    sections = []
    for section, entries in schema.items():
        lines = ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        sections.append(f'"{section}": {{\n{lines}\n}}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    PATH.write_text(as_text(schema()))
