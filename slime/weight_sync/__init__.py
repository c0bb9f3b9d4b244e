"""Copies the trainer's weights into the engines: a source, a route, and a loader in the engine.

- `source` splits a rank's weights into shards, and packs them into `buckets` in the `staging` buffer.
- `lazy_view` and `quantization` transform the shards as they are read: LoRA's merge, and then FP8.
- The route is `colocated` (CUDA IPC), `broadcast` (NCCL) or `files`. `control` has the steps that drive an engine.
- Where ranks need only slices, a route uses an all-to-all `exchange`, which `schedule` plans.
- In each rank of an engine, `worker` serves the `rpc`, and `receiver` feeds `direct_loader` or `general_loader`.
- `checksum` verifies every sync, and `equality_check` implements --check-weight-update-equal.
"""
