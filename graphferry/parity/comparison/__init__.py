"""Telling a real difference between two results from rounding."""
