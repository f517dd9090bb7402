"""Writing TF.js models, in the form that its converter gives them."""

import json
import struct

import numpy as np


def encoded(name, array, quantization=None):
    """A weight's entry in the manifest, and its bytes."""
    array = np.asarray(array)
    array = array.astype("int32") if array.dtype == np.int64 else array
    spec = {"name": name, "shape": list(array.shape), "dtype": array.dtype.name}
    if array.dtype == object:
        data = b"".join(struct.pack("<I", len(text)) + text for text in array.ravel())
        return spec | {"dtype": "string"}, data
    if quantization:
        spec["quantization"] = {"dtype": quantization}
        if quantization != "float16":
            low, scale = float(array.min()), float(np.ptp(array)) / np.iinfo(quantization).max
            spec["quantization"] |= {"min": low, "scale": scale}
            array = np.rint((array - low) / scale)
        array = array.astype(quantization)
    return spec, array.tobytes()


def save(folder, topology, weights, quantization=None, shard_bytes=2**22, **others):
    """Write a model into `folder`. `quantization` is a dtype by the name of a weight."""
    parts = [encoded(name, x, (quantization or {}).get(name)) for name, x in weights.items()]
    data, paths = b"".join(data for _, data in parts), []
    for start in range(0, len(data), shard_bytes):
        paths.append(f"group1-shard{len(paths) + 1}.bin")
        (folder / paths[-1]).write_bytes(data[start : start + shard_bytes])
    manifest = [{"paths": paths, "weights": [spec for spec, _ in parts]}]
    model = {"modelTopology": topology, **others, "weightsManifest": manifest}
    (folder / "model.json").write_text(json.dumps(model, indent=1))
    return folder / "model.json"
