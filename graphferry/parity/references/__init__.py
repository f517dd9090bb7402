"""Running a model in its own framework, in a process of its own."""
