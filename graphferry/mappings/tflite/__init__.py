"""TFLite's operators. A mapping sees real numbers, unless `quantization.py` says otherwise."""
