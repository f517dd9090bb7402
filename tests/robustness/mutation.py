"""Seeded damage to bytes and to protobuf messages."""

import json
import zipfile
import zlib

import h5py
import numpy as np

import graphferry as gf
from graphferry.errors import suppress_refusal
from graphferry.formats.tflite import flatbuffer
from graphferry.formats.tflite.schema import ENUMS
from graphferry.graph import OPS
from graphferry.importer.detection import open_source
from graphferry.importer.request import Request

_INTEGERS = [0, 1, -1, 2, 3, 5, 7, 9, 16, -2, 100, 10**5, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
_FLOATS = [0.0, -1.0, 0.5, 1e30, float("inf"), float("nan")]


def damaged_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            data[at] ^= 1 << rng.randrange(8)
        case 1:
            data[at : at + rng.randint(1, 4)] = rng.randbytes(rng.randint(0, 4))
        case 2:
            data[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFF])
        case 3:
            del data[at:]
    return bytes(data)


def _places(proto):
    """Each field that is set, at any depth, as (message, field)."""
    for field, value in proto.ListFields():
        yield proto, field
        if field.message_type:
            items = [value[key] for key in sorted(value)] if hasattr(value, "keys") else value
            for item in items if field.is_repeated else [value]:
                if hasattr(item, "ListFields"):
                    yield from _places(item)


def damaged_message(proto, rng):
    """A copy that still parses, with one field dropped, repeated or changed."""
    copy = type(proto).FromString(proto.SerializeToString(deterministic=True))
    places = list(_places(copy))
    owner, field = rng.choice(places)
    value = getattr(owner, field.name)
    if rng.random() < 0.1:
        owner.ClearField(field.name)
    elif hasattr(value, "keys"):
        del value[rng.choice(sorted(value))]
    elif field.is_repeated and (field.message_type or rng.random() < 0.3):
        position = rng.randrange(len(value))
        value.append(value[position]) if rng.random() < 0.5 else value.pop(position)
    elif field.message_type:
        value.Clear()
    else:
        old = value[0] if field.is_repeated else value
        if isinstance(old, str):
            texts = (getattr(o, f.name) for o, f in places if f.type == f.TYPE_STRING)
            new = rng.choice(["", *sorted({text for text in texts if isinstance(text, str)})])
        elif isinstance(old, bytes):
            new = damaged_bytes(old or b"x", rng)
        else:
            new = rng.choice(_FLOATS if isinstance(old, float) else _INTEGERS)
        try:
            if field.is_repeated:
                value[rng.randrange(len(value))] = new
            else:
                setattr(owner, field.name, new)
        except (ValueError, TypeError):
            owner.ClearField(field.name)
    return copy


def retyped_message(proto, rng):
    """A copy with one dtype, or one rank, changed in every place, so that the model is consistent."""
    copy = type(proto).FromString(proto.SerializeToString(deterministic=True))
    places = list(_places(copy))
    dtypes = [
        (o, f.name) for o, f in places if f.name in ("elem_type", "type", "dtype", "data_type")
    ]
    dtypes = [(o, name) for o, name in dtypes if isinstance(getattr(o, name), int)]
    dtypes = [(o, name) for o, name in dtypes if o.DESCRIPTOR.name != "AttributeProto"]
    shapes = [getattr(o, f.name) for o, f in places if f.name in ("dim", "dims")]
    if dtypes and rng.random() < 0.5:
        old, new = getattr(*rng.choice(dtypes)), rng.randint(1, 16)
        for owner, name in dtypes:
            if getattr(owner, name) == old and rng.random() < 0.9:
                setattr(owner, name, new)
    elif shapes:
        sizes = rng.choice(shapes)
        sizes.append(sizes[0]) if rng.random() < 0.3 else sizes.pop()
    return copy


def _json_places(part):
    """Each item at any depth, as (holder, key)."""
    for key, item in part.items() if isinstance(part, dict) else enumerate(part):
        yield part, key
        if isinstance(item, dict | list):
            yield from _json_places(item)


def damage_json(document, rng):
    """Drop or change one item, at any depth."""
    places = list(_json_places(document))
    holder, key = rng.choice(places)
    alike = [h[k] for h, k in places if type(h[k]) is type(holder[key])]
    if rng.random() < 0.15:
        del holder[key]
    elif key == "op":
        holder[key] = rng.choice(sorted(OPS))
    else:
        strange = [None, 0.5, "", "add", [], [[0]], {}, True, {"dtype": "string"}]
        new = rng.choice(rng.choice([alike, _INTEGERS, strange]))
        holder[key] = json.loads(json.dumps(new))


def damage_ferry(path, rng):
    """Damage the file's document, and make its checksum valid again."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["program.json"])
    damage_json(rng.choice([document, document["graph"]]), rng)
    path.unlink()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"program.json": json.dumps(document)}).items():
            archive.writestr(name, content)
        archive.comment = bytes(8)
    contents = path.read_bytes()[:-8]
    path.write_bytes(contents + b"%08x" % zlib.crc32(contents))


def _record_places(part):
    """Each field that is set and each item, at any depth, as (container, key)."""
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        if value is not None:
            yield part, key
        if isinstance(value, dict | list):
            yield from _record_places(value)


def damaged_tflite(content, rng):
    """Usually a file that still decodes, with one field dropped or changed."""
    if rng.random() < 0.15:
        return damaged_bytes(content, rng)
    model = flatbuffer.decode(content)
    places = list(_record_places(model))
    # Most fields are zero because they are left out.
    weights = [0.1 if isinstance(p[k], int) and not p[k] else 1 for p, k in places]
    ((part, key),) = rng.choices(places, weights)
    value = part[key]
    if isinstance(value, np.ndarray) and value.size and rng.random() < 0.7:
        new = np.array(rng.choice(_FLOATS if value.dtype.kind == "f" else _INTEGERS))
        part[key] = value.copy()
        part[key][rng.randrange(value.size)] = new.astype(value.dtype)
    elif isinstance(value, np.ndarray):
        part[key] = np.resize(value, rng.randrange(value.size + 2))
    elif isinstance(value, str):
        enums = [list(members) for members in ENUMS.values() if value in members]
        part[key] = rng.choice(enums[0]) if enums else ""
    elif isinstance(value, dict | list):
        del part[key]
    else:
        part[key] = rng.choice(_FLOATS if isinstance(value, float) else _INTEGERS)
    try:
        return bytes(flatbuffer.encode(model))
    except (KeyError, TypeError):  # No file can hold that.
        return damaged_bytes(content, rng)


def rewrite_keras_config(path, change):
    """Have `change` alter the config in a `.keras` or `.h5` file."""
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            change(config := json.loads(file.attrs["model_config"]))
            file.attrs["model_config"] = json.dumps(config)
        return
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(config := json.loads(members["config.json"]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, content)


def is_refused(source, feeds):
    """Survey, load and run `source`. Any exception but a refusal comes through."""
    with suppress_refusal():
        open_source(source).survey(Request())
    with suppress_refusal():
        model = gf.load(source)
        model.run(dict(zip(model.inputs, feeds, strict=False)))
        return False
    return True
