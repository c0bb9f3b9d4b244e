"""The import paths of THUDM/slime, and of earlier releases, that plugins use. Re-exports only."""
