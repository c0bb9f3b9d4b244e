"""Megatron's data parallelism around a rank's shard of the model."""

from typing import Any

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from slime.trainer.model import PolicyModel


class DataParallelPolicy(DistributedDataParallel):
    """Megatron's DDP wrapper around a `PolicyModel`.

    Each of `flats` has weights in one buffer and their float32 gradients in another. Experts have their own.
    """

    def __init__(self, model: PolicyModel) -> None:
        options = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        super().__init__(model.config, options, model)
        self.flats = [*self.buffers, *self.expert_parallel_buffers]
        self._exchanges = any(flat.data_parallel_world_size > 1 for flat in self.flats)

    # A lone rank has nothing to exchange, but a collective would still copy the buffer or set up NCCL.
    def finish_grad_sync(self, *args: Any, **kwargs: Any) -> None:
        self.module.adapters.sum_partial_gradients()
        if self._exchanges:
            super().finish_grad_sync(*args, **kwargs)

    def start_param_sync(self, *args: Any, **kwargs: Any) -> None:
        if self._exchanges:
            super().start_param_sync(*args, **kwargs)
