"""A graph as a list of steps on buffers, which either back end can run."""
