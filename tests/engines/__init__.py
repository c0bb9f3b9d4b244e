"""A package, so that pytest stops the shared engines when this folder is done."""
