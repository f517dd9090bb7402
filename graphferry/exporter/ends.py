"""Changing the layout and the names of a program's inputs and outputs, for any format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphferry import ops
from graphferry.errors import GraphFerryError, suggestions
from graphferry.exporter.options import Options
from graphferry.graph import Builder, Graph, Program, TensorType, Type, Value
from graphferry.graph.feeds import spelling
from graphferry.graph.rewrite import replay

Move = tuple[int, int]
"""The axis that holds the channels in the model, and the one that holds them in the file."""
TO_FIRST, TO_LAST = (-1, 1), (1, -1)

_WINDOWED = (ops.conv, ops.conv_transpose, ops.integer_conv, ops.max_pool, ops.avg_pool)
_IMAGE_CHANNELS, _MOST_IMAGE_CHANNELS = (1, 3), 4
_MOST_LISTED = 8


class Ends(NamedTuple):
    """What the options ask of the ends, by the program's own spelling of their names.

    A name that an input and an output share stands for both.
    """

    moves: Mapping[str, Move]
    names: Mapping[str, str]

    @classmethod
    def of(cls, program: Program, options: Options) -> Ends:
        moves: dict[str, Move] = {}
        for move, names in ((TO_FIRST, options.channels_first), (TO_LAST, options.channels_last)):
            for name in (_spelled(name, program) for name in names):
                if moves.setdefault(name, move) != move:
                    raise GraphFerryError(f"{name!r} cannot have its channels both first and last")
                _check_move(program, name, move)
        renamed = {_spelled(old, program): new for old, new in options.rename.items()}
        if len(renamed) < len(options.rename):
            raise GraphFerryError("an input or output is renamed twice")
        _check_names(program, renamed)
        return cls(moves, renamed)

    def applied(self, program: Program) -> Program:
        program = _moved(program, self.moves) if self.moves else program
        return _renamed(program, self.names) if self.names else program


def end_names(program: Program) -> list[str]:
    """Those of the inputs and outputs that an export declares."""
    unused = (name for name, x in program.unused_inputs.items() if x)
    return list(dict.fromkeys((*program.inputs, *unused, *program.outputs)))


def _spelled(name: str, program: Program) -> str:
    if (ours := spelling(name, names := end_names(program))) is None:
        listed = ", ".join(map(repr, names[:_MOST_LISTED])) + ", ..." * bool(names[_MOST_LISTED:])
        hint = suggestions(name, names) or f" It has {listed}"
        raise GraphFerryError(f"the model has no input or output named {name!r}.{hint}")
    return ours


def _check_names(program: Program, renamed: Mapping[str, str]) -> None:
    counts = Counter(renamed.get(name, name) for name in (*end_names(program), *program.state))
    for old, new in renamed.items():
        if not isinstance(new, str) or not new or not new.isprintable():
            raise GraphFerryError(f"cannot rename {old!r} to {new!r}, which is not a name")
        if counts[new] > 1:
            raise GraphFerryError(
                f"cannot rename {old!r} to {new!r}: two ends would have that name"
            )


def _check_move(program: Program, name: str, move: Move) -> None:
    x = program.input_values.get(name)
    ends = (x, program.output_values.get(name), program.unused_inputs.get(name))
    for end in (end for end in ends if end is not None):
        if isinstance(end.type, TensorType) and end.type.shape is None:
            raise GraphFerryError(
                f"cannot move the channels of {name!r}, whose rank is open; "
                "give the inputs' shapes with --shape"
            )
        if not isinstance(end.type, TensorType) or len(end.type.shape or ()) < 3:
            raise GraphFerryError(
                f"{name!r} is {end.type}, and not a tensor with spatial axes and channels"
            )
    if x is not None and (evidence := _has_channels_at(program.graph, x, move[1] % x.ndim)):
        place = "first" if move == TO_FIRST else "last"
        raise GraphFerryError(
            f"{name!r} has its channels {place} already: {evidence}. "
            f"Leave it out of --channels-{place}"
        )


def _has_channels_at(graph: Graph, x: Value, axis: int) -> str | None:
    """What shows that the input `x` has its channels at `axis`, if that is plain."""
    layouts, found = {x: list(range(x.ndim))}, dict[int, str]()
    for node in graph.nodes:
        axes = next((layouts[y] for y in node.inputs if y in layouts), None)
        if axes is None or not node.outputs:
            continue
        if node.op in _WINDOWED and node.inputs[0] in layouts:
            found.setdefault(axes[-1], node.source.op_type or node.op.name)
        elif node.op is ops.transpose:
            layouts[node.outputs[0]] = [axes[each] for each in node.attrs["perm"]]
        elif node.op.elementwise or node.op in (ops.pad, ops.resize):
            layouts |= {y: axes for y in node.outputs if y.rank == x.ndim}
    if found:
        return f"that is how a {found[axis]} reads it" if list(found) == [axis] else None
    others = [size for each, size in enumerate(x.dims) if each not in (0, axis)]
    is_image = x.ndim == 4 and all(size is None or size > _MOST_IMAGE_CHANNELS for size in others)
    return f"it is {x.type}" if is_image and x.dims[axis] in _IMAGE_CHANNELS else None


def _moved(program: Program, moves: Mapping[str, Move]) -> Program:
    def laid_out(name: str, type: Type) -> Type:
        if name not in moves or not isinstance(type, TensorType):
            return type
        batch, *rest = type.labelled_shape or ()
        shift = -1 if moves[name] == TO_FIRST else 1
        return TensorType(type.dtype, (batch, *rest[shift:], *rest[:shift]))

    graph = program.graph
    with Builder() as builder:
        args = []
        for name, x in program.input_values.items():
            fed = builder.input(laid_out(name, x.type))
            args.append(ops.move_axis(fed, *moves[name][::-1]) if name in moves else fed)
        state = [builder.input(x.type) for x in graph.inputs[len(args) :]]
        new = replay(graph, [*args, *state])
        outputs = [
            ops.move_axis(new[y], *moves[name]) if name in moves else new[y]
            for name, y in program.output_values.items()
        ]
        outputs += [new[y] for y in graph.outputs[len(outputs) :]]
        named = {name: new[value] for name, value in graph.names.items() if name not in moves}
        graph = builder.finish(outputs, named)
    defaults = {
        name: np.moveaxis(array, *moves[name]) if name in moves else array
        for name, array in program.defaults.items()
    }
    unused = {
        name: x and x._replace(type=laid_out(name, x.type))
        for name, x in program.unused_inputs.items()
    }
    return replace(program, graph=graph, defaults=defaults, unused_inputs=unused)


def _renamed(program: Program, names: Mapping[str, str]) -> Program:
    def keyed(by_name: Mapping[str, Any]) -> dict[str, Any]:
        """An entry that merely has one of the new names gives way."""
        kept = {n: x for n, x in by_name.items() if n in names or n not in names.values()}
        return {names.get(name, name): x for name, x in kept.items()}

    about = program.metadata
    return replace(
        program,
        graph=replace(program.graph, names=keyed(program.graph.names)),
        inputs=tuple(names.get(name, name) for name in program.inputs),
        outputs=tuple(names.get(name, name) for name in program.outputs),
        defaults=keyed(program.defaults),
        unused_inputs=keyed(program.unused_inputs),
        metadata=replace(
            about,
            input_docs=keyed(about.input_docs),
            output_docs=keyed(about.output_docs),
            class_labels=keyed(about.class_labels),
        ),
    )


def without_missing_ends(options: Options, program: Program) -> Options:
    """`options`, for a part of a model, which may lack some of the ends that they name."""

    def kept(names: Sequence[str]) -> list[str]:
        return [name for name in names if spelling(name, end_names(program))]

    return replace(
        options,
        channels_first=kept(options.channels_first),
        channels_last=kept(options.channels_last),
        rename={old: options.rename[old] for old in kept(list(options.rename))},
    )
