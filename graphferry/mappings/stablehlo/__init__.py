"""StableHLO's ops, under MLIR's names for them and their attributes.

A custom call goes by `@` and its target. TensorFlow's `Xla` ops share these functions.
"""
