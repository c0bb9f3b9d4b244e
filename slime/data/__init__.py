"""Reads prompts, and turns finished samples into scheduled training batches."""
