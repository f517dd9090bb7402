"""Writing programs as TFLite files, in the builtin operators that LiteRT runs."""
