"""TensorFlow.js models: a `model.json`, with its weights in files beside it."""
