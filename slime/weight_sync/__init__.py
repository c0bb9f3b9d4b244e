"""Copies the trainer's weights into the engines: a source, a route, and a loader in the engine.

- `source` splits a rank's weights into shards, and packs them into buckets in the `staging` buffer.
- The route is `colocated` (CUDA IPC) or `broadcast` (NCCL). `control` has the steps that drive an engine, over `rpc`.
- In each rank of an engine, `worker` serves that RPC, and `receiver` feeds `direct_loader` or `general_loader`.
- `checksum` verifies every sync, and `equality_check` implements --check-weight-update-equal.
"""
