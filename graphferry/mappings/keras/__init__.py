"""Keras's layers and operations, in inference mode.

A mapping takes the arguments of the layer's call, and its config as keywords. The keyword `site`
gives it the layer's weights, masks and dtype. A `keras.ops` operation is registered as "ops.Name".
"""
