"""Write the schema files through which graphferry reads and writes TensorFlow's formats.

Run it with the TensorFlow release to follow: `python scripts/generate_tensorflow_schema.py`.
"""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2
from google.protobuf.descriptor import FileDescriptor
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.core.example import example_pb2
from tensorflow.core.framework import kernel_def_pb2, op_def_pb2
from tensorflow.core.protobuf import saved_model_pb2, tensor_bundle_pb2, trackable_object_graph_pb2
from tensorflow.core.util import saved_tensor_slice_pb2
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import kernels
from tensorflow.python.training import checkpoint_state_pb2

FOLDER = Path(__file__).parent.parent / "graphferry" / "formats" / "tensorflow"
MODULES = (
    saved_model_pb2,
    tensor_bundle_pb2,
    trackable_object_graph_pb2,
    example_pb2,
    checkpoint_state_pb2,
    kernel_def_pb2,
    saved_tensor_slice_pb2,
    xla_data_pb2,
)


def message_definitions() -> bytes:
    """The proto files of `MODULES` and all that they import, each after its imports."""
    files = descriptor_pb2.FileDescriptorSet()

    def add(descriptor: FileDescriptor) -> None:
        if all(file.name != descriptor.name for file in files.file):
            for dependency in descriptor.dependencies:
                add(dependency)
            descriptor.CopyToProto(files.file.add())

    for module in MODULES:
        add(module.DESCRIPTOR)
    return files.SerializeToString(deterministic=True)


def op_signatures() -> bytes:
    """Every op's inputs, outputs and attributes, without documentation."""
    buffer = pywrap_tf_session.TF_GetAllOpList()
    ops = op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer))
    for op in ops.op:
        op.ClearField("summary")
        op.ClearField("description")
        for part in (*op.input_arg, *op.output_arg, *op.attr):
            part.ClearField("description")
    return ops.SerializeToString(deterministic=True)


def cpu_kernels() -> bytes:
    """The dtypes for which each op runs on a CPU."""
    found = {
        kernel_def_pb2.KernelDef(op=kernel.op, constraint=kernel.constraint).SerializeToString()
        for kernel in kernels.get_all_registered_kernels().kernel
        if kernel.device_type in ("CPU", "DEFAULT") and not kernel.label
    }
    listed = map(kernel_def_pb2.KernelDef.FromString, sorted(found))
    return kernel_def_pb2.KernelList(kernel=listed).SerializeToString(deterministic=True)


def unicode_scripts() -> str:
    """Where the script changes from one code point to the next, and the script of each run."""
    codes = np.arange(-1, 0x110001, dtype=np.int32)
    scripts = tf.strings.unicode_script(codes).numpy()
    changes = np.flatnonzero(np.diff(scripts)) + 1
    table = [codes[changes].tolist(), scripts[[0, *changes]].tolist()]
    return json.dumps(table, separators=(",", ":")) + "\n"


if __name__ == "__main__":
    (FOLDER / "messages.binpb").write_bytes(message_definitions())
    (FOLDER / "ops.binpb").write_bytes(op_signatures())
    (FOLDER / "kernels.binpb").write_bytes(cpu_kernels())
    (FOLDER / "scripts.json").write_text(unicode_scripts())
    (FOLDER / "release.py").write_text(
        '"""Written by scripts/generate_tensorflow_schema.py, with the .binpb files here."""\n\n'
        f'TENSORFLOW_VERSION = "{tf.__version__}"\n'
        f"GRAPH_DEF_VERSION = {tf.version.GRAPH_DEF_VERSION}\n"
    )
