"""One module for each command, with a `main(argv)` that returns the exit code."""
