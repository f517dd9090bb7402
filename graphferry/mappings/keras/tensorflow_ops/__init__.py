"""The layers that Keras 2 makes of a TensorFlow op, or of a function that is called on its tensors.

A function is found by its name in a table. Nothing is imported or run.
"""
