"""Carries the trainer's weights into the engines."""
