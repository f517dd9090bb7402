"""Record which opsets the installed onnxruntime loads, and the types that its CPU kernels take."""

import json
from collections import defaultdict
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state

TABLE = Path(__file__).parents[1] / "graphferry/exporter/onnx/kernels.json"
OPEN_ENDED = 2**31 - 1
LOWEST_OPSET = 11


def loads(opset: int) -> bool:
    text = f'<ir_version: 8, opset_import: ["": {opset}]> g (float x) => (float y) {{y = Neg(x)}}'
    try:
        onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    except _pybind_state.Fail:
        return False
    return True


def main() -> None:
    opsets = list(filter(loads, range(LOWEST_OPSET, onnx.defs.onnx_opset_version() + 1)))
    kernels = defaultdict(list)
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            kernels[kernel.op_name].append(kernel)
    rows = {}
    for name in sorted(kernels):
        versions = {
            onnx.defs.get_schema(name, n).since_version for n in opsets if onnx.defs.has(name, n)
        }
        for version in sorted(versions):
            forms = []
            for kernel in kernels[name]:
                first, last = kernel.version_range
                # An open-ended kernel serves only the version of the operator that it starts at.
                if first == version or first < version <= last < OPEN_ENDED:
                    types = kernel.type_constraints
                    forms.append({key: " ".join(sorted(types[key])) for key in sorted(types)})
            if forms:
                rows[f"{name}-{version}"] = sorted(forms, key=str)
    head = {"onnxruntime": onnxruntime.__version__, "highest_opset": opsets[-1]}
    lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in {**head, **rows}.items())
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
