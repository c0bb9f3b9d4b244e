"""THUDM/slime's import paths for plugins. Re-exports only."""
