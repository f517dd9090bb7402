"""Expected refusals. One that is not listed fails its test, and so does a listed one that is gone."""

from contextlib import contextmanager

import pytest

import graphferry as gf

NEEDS_RANK = "needs the rank of its input"


@contextmanager
def refused(reason):
    """The block must be refused with a message that matches `reason`."""
    with pytest.raises(gf.GraphFerryError, match=reason) as caught:
        yield
    error = caught.value
    while error is not None:
        assert not isinstance(error, gf.InternalError), f"a bug is no refusal: {error}"
        error = error.__cause__


def by_name(table):
    """From reasons, each with names that spaces separate, to the reason for each name."""
    return {name: reason for reason, names in table.items() for name in names.split()}
