"""The import paths of the trainer that plugins use. Re-exports only."""
