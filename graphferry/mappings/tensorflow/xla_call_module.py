"""XlaCallModule, in which jax2tf and Keras on JAX wrap a whole StableHLO program."""

from __future__ import annotations

from collections.abc import Sequence

from graphferry import ops
from graphferry.errors import GraphFerryError
from graphferry.formats.stablehlo.decoding import decode_module
from graphferry.formats.tensorflow.tensors import Function
from graphferry.graph import TensorType, Value
from graphferry.mappings import tensorflow_op
from graphferry.mappings.stablehlo.site import Context
from graphferry.mappings.stablehlo.translation import call_module
from graphferry.mappings.tensorflow.state import Site
from graphferry.mappings.tensorflow.xla import region

_VERSIONS = range(4, 11)
_FIRST_WITH_SHAPE_ASSERTIONS = 7


@tensorflow_op(
    "XlaCallModule",
    ignores=["Sout", "has_token_input_output", "use_shardy_partitioner"],
    limits="Versions 4 to 10. It needs the extra `stablehlo`.",
)
def xla_call_module(
    args: list[Value],
    *,
    version: int,
    module: str,
    dim_args_spec: Sequence[str],
    platforms: Sequence[str],
    function_list: Sequence[Function],
    disabled_checks: Sequence[str],
    site: Site,
) -> list[Value]:
    """A module for several platforms runs its code for the CPU, or else for the first of them."""
    if version not in _VERSIONS or dim_args_spec:
        raise GraphFerryError(
            f"version {version}{' with dim_args_spec' * bool(dim_args_spec)} is not supported "
            f"(only {_VERSIONS[0]} to {_VERSIONS[-1]}); export the model again with a current JAX"
        )
    decoded = decode_module(module.encode(errors="surrogateescape"))
    if len(platforms) > 1 and (main := decoded.functions.get("main")) and main.arguments:
        type = decoded.types[main.arguments[0]]
        index = platforms.index("CPU") if "CPU" in platforms else 0
        args = [ops.constant(index, type.dtype if isinstance(type, TensorType) else None), *args]
    checks_shapes = (
        version >= _FIRST_WITH_SHAPE_ASSERTIONS and "shape_assertions" not in disabled_checks
    )
    functions = [region(site, function) for function in function_list]
    return call_module(decoded, args, site.name, Context(functions, checks_shapes=checks_shapes))
