"""The probes of `slime doctor`. Each tries one thing for real, in a process of its own."""
