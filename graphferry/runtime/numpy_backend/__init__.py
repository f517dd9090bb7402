"""Running the steps of a schedule as NumPy calls."""
