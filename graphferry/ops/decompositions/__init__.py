"""Decompositions of ops that also have a kernel, for the back ends that lack those ops.

A short one may stand beside its kernel instead. None may lead back to its own op, and one that does
not cover a form, such as complex numbers, raises an error for it.
"""

from graphferry.ops.decompositions import (
    elementary,
    indexing,
    linalg,
    random,
    reductions,
    special,
    windows,
)

__all__ = ["elementary", "indexing", "linalg", "random", "reductions", "special", "windows"]
