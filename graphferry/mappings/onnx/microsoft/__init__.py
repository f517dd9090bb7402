"""The operators that onnxruntime's optimisers and quantisers write, in the domain `com.microsoft`.

The `onnx` package has no schemas for them, so each mapping states the defaults of its attributes.
Where their documentation and onnxruntime's CPU kernel differ, the kernel is followed.
"""
