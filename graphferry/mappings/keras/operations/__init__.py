"""The operations of `keras.ops`, with the dtypes that Keras 3 gives them on TensorFlow."""
