"""Resizing images. Their channels come first, since OpenCV misreads any other Resize."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry import ops
from graphferry.exporter.onnx.open_sizes import upsample
from graphferry.exporter.onnx.target import node, to_onnx
from graphferry.exporter.targets import Site, only_if
from graphferry.graph import TensorType, Value
from graphferry.graph.dtypes import FLOAT16, FLOAT32, INT64
from graphferry.ops.decompositions.windows import is_empty

_PROBED_SIZE = 5


def _order(x: Value, axes: Sequence[int], site: Site) -> list[int]:
    """The transpose that puts the resized `axes` last."""
    only_if(x.rank == 4 and len(axes) <= 2 and x.dtype in (FLOAT32, FLOAT16))
    only_if(not is_empty(x, site.shape or ()))
    resized = {axis % 4 for axis in axes}
    spatial = next((pair for pair in ((2, 3), (1, 2)) if resized <= set(pair)), ())
    only_if(spatial and len(resized) == len(axes))
    return [*(axis for axis in range(4) if axis not in spatial), *spatial]


def _resize(x: Value, order: Sequence[int], site: Site, *target: Any, **attrs: Any) -> Value:
    result = TensorType(x.dtype, [(site.shape or (None,) * 4)[axis] for axis in order])
    y = node("Resize", ops.transpose(x, order), None, *target, result=result, **attrs)
    return ops.transpose(y, np.argsort(order))


@to_onnx(ops.resize)
def resize(
    x: Value,
    sizes: Value,
    axes: Sequence[int],
    method: str,
    coordinates: str,
    *,
    site: Site,
    **_: Any,
) -> Value:
    """Runtimes round positions in their own ways, so the nearest elements are gathered instead."""
    order = _order(x, axes, site)
    only_if(method != "nearest" and coordinates != "half_pixel_unshifted")
    if method == "cubic" and not x.is_constant:
        # onnxruntime moves a transpose past Resize, and then has no cubic kernel that shrinks.
        pairs = zip(x.dims, site.shape or (None,) * 4, strict=True)
        only_if(all(a and b and a <= b for n, (a, b) in enumerate(pairs) if n in order[2:]))
    if len(axes) == 2 and axes[0] % 4 < axes[1] % 4:
        kept, sizes = order[:2], ops.cast(ops.ensure_shape(sizes, (2,)), INT64)
    else:
        only_if(len(axes) == 1 and axes[0] % 4 == order[-1])
        kept, sizes = order[:3], ops.cast(ops.ensure_shape(sizes, (1,)), INT64)
    wanted = ops.concat(ops.gather(ops.shape_of(x), kept), sizes)
    if not sizes.is_constant:
        # ONNX's inference takes a list of sizes to be empty unless it can tell its length.
        # In a subgraph it cannot read outer constants, so only broadcasting tells it that.
        wanted = node("Reshape", wanted, ops.constant([4], INT64), result=wanted)
        wanted = node("Add", wanted, np.zeros(4, INT64), result=wanted)
    return _resize(
        x, order, site, None, wanted, mode=method, coordinate_transformation_mode=coordinates
    )


@to_onnx(upsample)
def by_factors(x: Value, factors: Sequence[int], settings: Any, *, site: Site) -> Value:
    order, coordinates = _order(x, settings["axes"], site), settings["coordinates"]
    scales = np.ones(4, FLOAT32)
    scales[list(settings["axes"])] = factors
    attrs = {"mode": settings["method"]}
    if settings["method"] != "nearest":
        only_if(coordinates != "half_pixel_unshifted")
    else:
        pairs = zip(settings["axes"], factors, strict=True)
        only_if(all(_repeats(x.dims[axis], factor, settings) for axis, factor in pairs))
        # The first form is the one that most runtimes have, but is exact only for powers of two.
        is_exact = all(factor.bit_count() == 1 for factor in factors)
        coordinates = "asymmetric" if is_exact else "half_pixel"
        attrs["nearest_mode"] = "floor" if is_exact else "round_prefer_floor"
    return _resize(
        x, order, site, scales[order], coordinate_transformation_mode=coordinates, **attrs
    )


def _repeats(size: int | None, factor: int, settings: Any) -> bool:
    """Whether the nearest elements are each of an axis, `factor` times over."""
    coordinates = settings["coordinates"]
    # A position that is whole may come out just below, and which do depends on the size.
    is_uniform = coordinates != "align_corners" and (
        factor.bit_count() == 1 or coordinates == "half_pixel_unshifted"
    )
    if size is None and not is_uniform:
        return False
    places = ops.constant(np.arange(size or _PROBED_SIZE))
    picked = ops.resize(places, [places.known.size * factor], **{**settings, "axes": (0,)}).known
    return picked is not None and np.array_equal(picked, places.known.repeat(factor))
