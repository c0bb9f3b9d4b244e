"""A private channel into the process that holds an engine's model."""
