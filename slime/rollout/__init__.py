"""Turns prompts into scored samples."""
