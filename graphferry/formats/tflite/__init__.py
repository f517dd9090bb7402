"""TensorFlow Lite's schema, its flatbuffer encoding and its tensors."""
