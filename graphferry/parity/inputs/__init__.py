"""Seeded inputs for a model, for when the user brings none."""

from graphferry.parity.inputs.generation import FeedSet, generate_feed_sets, generate_feeds

__all__ = ["FeedSet", "generate_feed_sets", "generate_feeds"]
