"""Prompts in, scheduled training data out."""
