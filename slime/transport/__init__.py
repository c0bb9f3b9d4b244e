"""Moves a round's batch from the RolloutManager to the trainers."""
