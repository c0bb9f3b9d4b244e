"""Model families and their checkpoint formats."""
