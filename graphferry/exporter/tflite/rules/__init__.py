"""How each op is written in TFLite's builtin operators."""
