"""The check that the lists of refusals rest on can fail."""

import pytest

import graphferry as gf
from tests.refusals import refused


def test_a_listed_refusal_must_happen():
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"), refused("no such op"):
        pass


def test_a_refusal_must_give_the_listed_reason():
    with pytest.raises(AssertionError, match="did not match"), refused("no such op"):
        raise gf.GraphFerryError("out of memory")


@pytest.mark.expects_internal_error
def test_a_bug_is_no_refusal():
    with pytest.raises(AssertionError, match="no refusal"), refused("no such op"):
        raise gf.InternalError("no such op")
    with pytest.raises(AssertionError, match="no refusal"), refused("no such op"):
        raise gf.GraphFerryError("no such op") from gf.InternalError()
