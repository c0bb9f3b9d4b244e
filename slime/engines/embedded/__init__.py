"""A small engine for the CPU that serves SGLang's routes.

`routes` (HTTP) -> `scheduler` (whose turn it is) -> `batcher` (one step of a batch) -> `policy` and `speculator`.
The first two run on the event loop, the rest on one model thread. `followers` are the servers on further nodes.
"""
