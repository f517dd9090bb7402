"""Running the steps of a schedule as native code, which LLVM compiles for this processor."""
