"""A weight sync as other frameworks do it: through stock SGLang's /update_weights_from_tensor, with torch's IPC."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from slime.engines.client import EngineClient

BUCKET_BYTES = 512 << 20


def send_in_fresh_buckets(engine: EngineClient, tensors: Iterable[tuple[str, torch.Tensor]], skip_draft: bool) -> None:
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    def send(named: list[tuple[str, torch.Tensor]]) -> None:
        bucket = FlattenedTensorBucket(named)
        payload = {"flattened_tensor": bucket.flattened_tensor, "metadata": bucket.metadata}
        _update(engine, payload, skip_draft, load_format="flattened_bucket")

    pending: list[tuple[str, torch.Tensor]] = []
    for name, tensor in tensors:
        if pending and sum(item.nbytes for _, item in pending) + tensor.nbytes > BUCKET_BYTES:
            send(pending)
            pending = []
            torch.cuda.ipc_collect()
        pending.append((name, tensor))
    send(pending)
    torch.cuda.ipc_collect()


def send_as_handles(engine: EngineClient, tensors: Mapping[str, torch.Tensor], skip_draft: bool) -> None:
    from sglang.srt.model_executor.model_runner_components.weight_updater import LocalSerializedTensor

    _update(engine, [(name, LocalSerializedTensor([_dump(item)])) for name, item in tensors.items()], skip_draft)


def _update(engine: EngineClient, payload: Any, skip_draft: bool, **body: Any) -> None:
    torch.cuda.synchronize()
    serialized = [_dump(payload, output_str=True)]
    options = {"flush_cache": False, "disable_draft_model": skip_draft}
    engine.post("update_weights_from_tensor", serialized_named_tensors=serialized, **options, **body)


def _dump(value: Any, **options: Any) -> Any:
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

    monkey_patch_torch_reductions()
    return MultiprocessingSerializer.serialize(value, **options)
