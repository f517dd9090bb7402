"""Recorded cases: a model with its inputs and the outputs expected of it."""
