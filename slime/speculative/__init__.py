"""The Eagle3 draft model and its training."""
