"""What a person and a dashboard see of a run."""
