"""Who holds which memory: the plan before a run, and the guard during it."""
