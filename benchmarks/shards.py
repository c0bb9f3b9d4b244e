"""A rank's shard of made-up samples, and made-up weights."""

from collections.abc import Mapping

import torch

from slime.config import Config
from slime.core.batch import Batch
from slime.core.sample import Sample
from slime.data.schedule import split_round
from slime.data.train_data import build_train_data, tensorize
from slime.layers.weights import Weight
from slime.models import ModelSpec

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def draw_weights(_source: object, _spec: object, tensors: Mapping[Weight, torch.Tensor]) -> None:
    """Fill weights as transformers does, which is quicker than reading them."""
    for tensor in tensors.values():
        tensor.normal_(float(tensor.dim() == 1), 0.02)


def random_shard(config: Config, spec: ModelSpec, prompt: int, response: int, shares_prompt: bool = False) -> Batch:
    """Make a whole round as one group, in which each sample has an advantage."""
    count = config.rollout.samples_per_round
    rows = torch.randint(spec.vocab_size, (count, prompt + response))
    if shares_prompt:
        rows[:, :prompt] = rows[0, :prompt].clone()
    rewards = [(-1.0) ** index for index in range(count)]
    samples = [
        Sample(index=index, group_index=0, tokens=tokens, response_length=response, reward=rewards[index])
        for index, tokens in enumerate(rows.tolist())
    ]
    return shard_of(config, spec, samples, rewards)


def shard_of(config: Config, spec: ModelSpec, samples: list[Sample], rewards: list[float]) -> Batch:
    data = build_train_data(samples, list(map(tensorize, samples)), rewards, rewards)
    return on_device(split_round(data, config, spec.forward_flops)[0])


def on_device(shard: Batch) -> Batch:
    """Return a shard as a transport would deliver it."""
    shard = dict(shard)
    for name, dtype in ("tokens", torch.int64), ("loss_masks", torch.int32):
        shard[name] = [torch.tensor(array, dtype=dtype, device=DEVICE) for array in shard[name]]
    return shard | {"rollout_mask_sums": torch.tensor(shard["rollout_mask_sums"], device=DEVICE)}
