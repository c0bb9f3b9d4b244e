"""Trainers and engines. Nothing here knows of Ray."""
