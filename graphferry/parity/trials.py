"""The sets of inputs on which a model is checked, and comparing its outputs on one of them."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from graphferry import ops
from graphferry.api.model import Model
from graphferry.errors import GraphFerryError
from graphferry.graph import Builder, Program
from graphferry.graph.dtypes import FLOAT16
from graphferry.graph.rewrite import inline
from graphferry.graph.types import type_of
from graphferry.parity.comparison.noise import RoundingNoise, Samples
from graphferry.parity.comparison.tensors import compare, criteria_of, thresholds
from graphferry.parity.inputs import generate_feed_sets
from graphferry.parity.references.processes import ReferenceFailed, RunFailed
from graphferry.parity.references.runners import Imported, Results
from graphferry.parity.references.tracing import first_arguments
from graphferry.parity.reports.report import Comparison, Report

ADVICE = "\nThe inputs were generated; give real ones with --input, or sizes with --shape."
PROGRESS = logging.getLogger("graphferry.progress")
"""Tells each stage of a check, at info level."""
_ORDINARY_SETS = ("usual", "edges")


@dataclass(frozen=True)
class Trial:
    """A model, and the inputs on which it is to be compared."""

    model: Imported
    feeds: Mapping[str, Any]
    noise: RoundingNoise
    """That of all the model's steps. The trials of one model share it."""
    origin: str = "the given inputs"
    advice: str = ""
    """What may help if the reference rejects the inputs."""
    is_extreme: bool = False
    """Its values were generated to lie far out, perhaps beyond what the model is for."""

    @classmethod
    def given(cls, model: Imported, feeds: Mapping[str, Any]) -> Trial:
        return cls(model, model.conformed(feeds), _noise_of(model))

    @classmethod
    def several(
        cls,
        model: Imported,
        feeds: Mapping[str, Any] | None,
        seed: int,
        *,
        float16: bool = False,
        integer_kernels: bool = False,
    ) -> list[Trial]:
        """The flags allow for the other side's float16 weights, and its fixed-point arithmetic."""
        noise = _noise_of(model, float16, integer_kernels)
        if feeds is not None:
            _check_loops_end(model.program, feeds)
            return [cls(model, model.conformed(feeds), noise)]
        PROGRESS.info("generating inputs")
        return [
            cls(
                model,
                each.feeds,
                noise,
                f"generated inputs (seed {seed}, {each.name} set)",
                ADVICE,
                each.name not in _ORDINARY_SETS,
            )
            for each in generate_feed_sets(model.program, seed)
        ]

    def refusal(self, error: GraphFerryError) -> ReferenceFailed:
        """`error`, with advice unless the reference failed before it saw the inputs."""
        return error if type(error) is ReferenceFailed else RunFailed(f"{error}{self.advice}")

    def report(self, expected: Results, actual: Results, tolerance: float | None = None) -> Report:
        """The comparison of the outputs. Where there are several steps, each shows its worst."""
        program = self.model.program
        criteria = criteria_of(program.graph, tolerance)
        steps = list(
            zip([actual.outputs, *actual.later], [expected.outputs, *expected.later], strict=False)
        )

        def compared(position: int, name: str, step: int) -> Comparison:
            value = program.graph.outputs[position]
            own = criteria[value]
            if self.noise.float16:
                own = own._replace(decisive=max(own.decisive, thresholds(FLOAT16).decisive))
            if step:  # Whatever reached the state may reach this output now.
                state = [criteria[y] for y in program.graph.outputs[len(program.outputs) :]]
                own = own._replace(is_random=any(each.is_random for each in (own, *state)))
            ours, theirs = (outputs[position] for outputs in steps[step])
            samples = self._samples[step * len(program.outputs) + position]
            found = compare(name, ours, theirs, own, samples)
            node, op_type = value.node.source if value.node else ("", "")
            problem = found.problem and f"in run {step + 1}, " * bool(step) + found.problem
            return replace(found, node=node or name, op_type=op_type, problem=problem)

        outputs = {}
        for position, name in enumerate(program.outputs):
            rows = [compared(position, name, step) for step in range(len(steps))]
            outputs[name] = next((r for r in rows if not r.ok), max(rows, key=Comparison.severity))
        report = Report(actual.description, expected.description, self.description, outputs)
        return replace(report, feeds=self.feeds)

    @cached_property
    def _samples(self) -> Sequence[Samples]:
        """For each output of each step."""
        return self.noise.samples(first_arguments(self.model.program, self.feeds))

    @property
    def description(self) -> str:
        fed = ", ".join(
            name if isinstance(data, list | None) else f"{name} {type_of(data)}"
            for name, data in self.feeds.items()
        )
        runs = f", {self.model.steps} runs in a row" * (self.model.steps > 1)
        return f"{self.origin}: {fed}{runs}" if fed else f"no inputs{runs}"


def _check_loops_end(program: Program, feeds: Mapping[str, Any]) -> None:
    """The core bounds a loop's iterations, and a framework does not."""
    if any(node.op is ops.while_op for node in program.graph.walk()):
        try:
            Model(program).run(feeds, seed=0)
        except GraphFerryError as error:
            if error.keeps_class:
                raise


def _noise_of(
    model: Imported, float16: bool = False, integer_kernels: bool = False
) -> RoundingNoise:
    """That of a graph which takes the model's steps on the same inputs, and gives all the outputs."""
    program = model.program
    integer_kernels |= any(reference.has_integer_kernels for reference in model.references)
    if model.steps == 1:
        return RoundingNoise(program.graph, float16, integer_kernels)
    with Builder() as builder:
        args = [builder.input(x.type) for x in program.graph.inputs]
        outputs = []
        for _ in range(model.steps):
            results = inline(program.graph, args)
            outputs += results[: len(program.outputs)]
            args[len(program.inputs) :] = results[len(program.outputs) :]
        return RoundingNoise(builder.finish(outputs), float16, integer_kernels)
