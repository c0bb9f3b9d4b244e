"""A run's logs: the run folder, the terminal, TensorBoard and Weights & Biases."""
