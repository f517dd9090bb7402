"""Reading Keras models: their files, their weights and the graph of their layers."""
