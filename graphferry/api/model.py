"""A loaded model."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType
from typing import Any

from graphferry.api.embedding import embed
from graphferry.api.weights import weights_of, with_weights
from graphferry.errors import GraphFerryError, counted, suggestions
from graphferry.exporter.options import Options, Written
from graphferry.graph import OptionalType, Program, Type, Value
from graphferry.graph.builder import ACTIVE
from graphferry.graph.dtypes import Array
from graphferry.graph.feeds import conform, spelling
from graphferry.graph.randomness import seeded
from graphferry.limits import LIMITS, Limits, current_limits
from graphferry.runtime.executor import Executor


class Model:
    """Made by `load`, `trace` or `grad`."""

    def __init__(
        self,
        program: Program,
        jit: bool = False,
        threads: int | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.program, self.limits = program, limits or current_limits()
        self.inputs: dict[str, Type] = {n: v.type for n, v in program.input_values.items()}
        self.outputs: dict[str, Type] = {n: v.type for n, v in program.output_values.items()}
        self.executor = Executor(program, jit, threads)
        self._state_lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Give the variables that runs update their starting values again."""
        self._state = list(self.program.state.values())

    @property
    def tensors(self) -> dict[str, Type]:
        """The type of every tensor that `outputs=` can name, in the order of their computation."""
        program = self.program
        named = {**program.input_values, **program.graph.names, **program.output_values}
        return {name: value.type for name, value in named.items()}

    @property
    def weights(self) -> Mapping[str, Array]:
        """The float and quantised constants and variables, by their source names, read-only."""
        return MappingProxyType(weights_of(self.program))

    def with_weights(self, weights: Mapping[str, Any]) -> Model:
        """A new model, with copies of `weights` in place of those of the same names and shapes."""
        with self.limits.applied():
            return self.like(with_weights(self.program, weights))

    def like(self, program: Program) -> Model:
        """A model of `program`, with the settings of this one."""
        return Model(program, self.executor.jit, self.executor.threads, self.limits)

    def run(
        self, feeds: Mapping[str, Any] | None = None, seed: int | None = None
    ) -> dict[str, Any]:
        """Compute the outputs, as arrays that the caller owns. `seed` makes random ops repeat."""
        args = self.arguments({} if feeds is None else feeds)
        if seed is None:
            return dict(zip(self.outputs, self._results(args), strict=True))
        with seeded(seed):
            return dict(zip(self.outputs, self._results(args), strict=True))

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """`run`, with inputs in order or by keyword. Several outputs are returned as a tuple.

        Called on traced values, the model becomes a part of the one being traced.
        """
        if len(args) > len(self.inputs):
            raise GraphFerryError(
                f"the model takes {counted(len(self.inputs), 'input')}, got {len(args)}"
            )
        feeds = dict(zip(self.inputs, args, strict=False))
        for name, data in named.items():
            if (ours := spelling(name, self.inputs) or name) in feeds:
                raise GraphFerryError(f"input {ours!r} is fed twice")
            if ours not in self.inputs and spelling(name, self.program.unused_inputs) is None:
                raise self._unknown_input(name)
            feeds[ours] = data
        is_traced = ACTIVE.get() is not None and any(isinstance(x, Value) for x in feeds.values())
        results = embed(self.program, feeds) if is_traced else self._results(self.arguments(feeds))
        return results[0] if len(results) == 1 else tuple(results)

    def _results(self, args: list[Any]) -> list[Any]:
        if self.limits is not current_limits():
            with self.limits.applied():
                return self._results(args)
        if not self._state:
            return self.executor(args)
        with self._state_lock:
            results = self.executor([*args, *self._state])
            self._state = results[len(self.outputs) :]
        return results[: len(self.outputs)]

    def save(
        self,
        path: str | os.PathLike[str],
        opset: int | None = None,
        format: str | None = None,
        channels_first: Sequence[str] = (),
        *,
        channels_last: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        float16: bool = False,
    ) -> Written:
        """Write the model as .ferry, .onnx, .pb or .tflite; or with `format="saved_model"`.

        `opset` is ONNX's. The inputs and outputs in `channels_first` get their last axis in second
        place, and those in `channels_last` their second axis last. Both go by the names from before
        `rename`. `float16` stores the weights in half the room, and still computes in float32.
        """
        from graphferry.exporter.saving import save

        first, last = ([x] if isinstance(x, str) else x for x in (channels_first, channels_last))
        options = Options(format, opset, first, last, rename or {}, float16)
        with self.limits.applied():
            return save(self.program, Path(path), options)

    def arguments(self, feeds: Mapping[str, Any]) -> list[Any]:
        """`feeds`, checked and converted, in the order of the inputs and with defaults filled in."""
        if not isinstance(feeds, Mapping):
            raise GraphFerryError(
                f"feeds is a dict of inputs by name, not {feeds.__class__.__name__}; "
                "model(x) takes them in order"
            )
        given: dict[str, Any] = {}
        for name, data in feeds.items():
            ours = name if name in self.inputs else spelling(name, self.inputs)
            if ours in given:
                raise GraphFerryError(f"input {ours!r} is fed twice")
            if ours is not None:
                given[ours] = conform(ours, data, self.inputs[ours])
            elif spelling(name, self.program.unused_inputs) is None:
                raise self._unknown_input(name)
        if len(given) < len(self.inputs):
            optional = {
                n: None for n, type in self.inputs.items() if isinstance(type, OptionalType)
            }
            given = {**optional, **self.program.defaults, **given}
            if missing := [f"{n!r} ({type})" for n, type in self.inputs.items() if n not in given]:
                raise GraphFerryError(f"no value was given for input {', '.join(missing)}")
        return [given[name] for name in self.inputs]

    def _unknown_input(self, name: str) -> GraphFerryError:
        if spelling(name, self.program.graph.names):
            return GraphFerryError(
                f"{name!r} is not an input of the model; to feed it, name it in inputs= or with --cut"
            )
        listing = f" Its inputs are {', '.join(map(repr, self.inputs)) or 'none'}."
        hint = suggestions(name, [*self.inputs, *self.program.unused_inputs]) or listing
        return GraphFerryError(f"the model has no input named {name!r}.{hint}")

    def __reduce__(self) -> tuple[Any, ...]:
        """The program, the settings and the current state. Plans are made again where needed."""
        from graphferry.api.pickling import encoded, restored

        limits = None if self.limits is LIMITS else asdict(self.limits)
        settings = self.executor.jit, self.executor.threads, limits
        return restored, (type(self), *encoded(self.program), *settings), {"_state": self._state}

    def __str__(self) -> str:
        """The graph, as text."""
        return str(self.program)

    def __repr__(self) -> str:
        return f"<Model {self.inputs} -> {self.outputs}>"
