"""A rank without Ray, and the same training written plainly with transformers."""

import contextlib
import functools
import itertools
import re
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from slime.checkpoint.sources import find_sources, with_draft_folder
from slime.config import parse_config
from slime.config.layout import data_rank
from slime.core.sample import Sample
from slime.data.schedule import split_round
from slime.data.train_data import build_train_data, tensorize
from slime.memory.sizes import Placement
from slime.models.registry import load_language_model
from slime.trainer.process_group import join
from slime.trainer.trainer import Trainer
from slime.weight_sync.lazy_view import LazyView

GROUPS, GROUP_SIZE = 3, 4
# Adam divides by the gradient's size, so with a tiny epsilon it would magnify rounding errors.
FLAGS = f"""--rollout-batch-size {GROUPS} --n-samples-per-prompt {GROUP_SIZE} --colocate --lr 1e-3 --adam-eps 1e-4
    --lr-decay-style constant --weight-decay 0.1 --rollout-temperature 0.7 --eps-clip 0.05 --eps-clip-high 0.08
    --use-dynamic-batch-size --max-tokens-per-gpu 70"""


def join_alone(device):
    if not dist.is_initialized():
        join(dist.HashStore(), 0, 1, torch.device(device), timedelta(minutes=5))


def make_trainer(folder, flags="", placement=None, device="cpu", rounds=3):
    words = f"{FLAGS} --hf-checkpoint {folder} --actor-num-gpus-per-node {dist.get_world_size()} {flags}".split()
    config = parse_config(words, gpu_count=int(device != "cpu"))
    sources, placement = find_sources(config), placement or Placement()
    with tempfile.TemporaryDirectory() as blank:
        trainer = Trainer(config, with_draft_folder(sources, config, Path(blank)), placement, torch.device(device))
    trainer.build(rounds)
    return trainer, config


def make_samples(seed):
    """Ragged, with holes in the masks, one sample with no advantage and one with nothing to train on."""
    generator = torch.Generator().manual_seed(seed)

    def tokens(low, high):
        return torch.randint(
            500, (int(torch.randint(low, high, (), generator=generator)),), generator=generator
        ).tolist()

    samples = []
    for group in range(GROUPS):
        prompt = tokens(1, 2) if group == 0 else tokens(5, 15)
        for _ in range(GROUP_SIZE):
            response = tokens(1, 14)
            mask = [int(position % 4 != 2) for position in range(len(response))]
            samples.append(
                Sample(
                    index=len(samples),
                    group_index=group,
                    tokens=prompt + response,
                    response_length=len(response),
                    loss_mask=mask,
                    reward=float(torch.randn((), generator=generator)),
                )
            )
    samples[1].reward = 0.0
    samples[6].loss_mask = [0] * samples[6].response_length
    return samples


def shard_of(samples, config, device="cpu"):
    rewards = [sample.reward for sample in samples]
    data = build_train_data(samples, [tensorize(sample) for sample in samples], rewards, rewards)
    shard = split_round(data, config, lambda length: length)[data_rank(config, dist.get_rank())]
    dtypes = {
        "tokens": torch.int64,
        "loss_masks": torch.int32,
        "rollout_log_probs": None,
        "teacher_log_probs": None,
        "rollout_routed_experts": None,
    }
    for name, dtype in dtypes.items():
        if name in shard:
            shard[name] = [torch.tensor(array, dtype=dtype, device=device) for array in shard[name]]
    shard["rollout_mask_sums"] = torch.tensor(shard["rollout_mask_sums"], device=device)
    return shard


def untimed(records):
    return [{name: value for name, value in record.items() if not name.startswith("perf/")} for record in records]


def weights_of(trainer):
    """Gather the weights of all ranks, as whole Hugging Face tensors."""
    views = (item for shard in trainer.weight_shards() for item in shard.views.items())
    return assembled({part: view.read() if isinstance(view, LazyView) else view for part, view in views})


def gradients_of(trainer):
    trained = ((weight, parameter) for weight, parameter in trainer.actor.model.weights.items() if not weight.is_frozen)
    views = (weight.hf_views(parameter.main_grad) for weight, parameter in trained)
    return assembled({part: view for own in views for part, view in own.items()})


def assembled(views):
    gathered, tensors = [None] * dist.get_world_size(), {}
    dist.all_gather_object(gathered, {part: view.to("cpu", torch.float32, copy=True) for part, view in views.items()})
    for part, view in (item for own in gathered for item in own.items()):
        whole = tensors.setdefault(part.name, torch.full(part.whole_shape, torch.nan))
        whole[part.slices] = view.reshape(part.shape)
    return tensors


def hf_named(tensors):
    """Transformers stacks the experts of a layer, which its files keep apart."""
    named = {}
    for name, tensor in tensors.items():
        module, _, stack = name.rpartition(".")
        if not module.endswith(".experts"):
            named[name] = tensor
            continue
        kinds = ["gate", "up"] if stack == "gate_up_proj" else ["down"]
        for expert, matrix in enumerate(tensor):
            named |= zip(
                (f"{module}.{expert}.{kind}_proj.weight" for kind in kinds), matrix.chunk(len(kinds)), strict=True
            )
    return named


class PlainTrainer:
    """One unpacked sample at a time, with full logits and torch's AdamW."""

    load = staticmethod(load_language_model)

    def __init__(self, folder, config):
        self.config = config
        self.model, self.reference = (
            self.load(Path(folder), dtype=torch.float32, attn_implementation="eager") for _ in range(2)
        )
        stored = {name: item for path in Path(folder).glob("*.safetensors") for name, item in load_file(path).items()}
        self._vision = {name: item.float() for name, item in stored.items() if name.startswith("model.visual.")}
        parameters, options = list(self.model.parameters()), config.optimizer
        groups = [
            {"params": [item for item in parameters if item.dim() > 1], "weight_decay": options.weight_decay},
            {"params": [item for item in parameters if item.dim() == 1], "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, options.lr, (options.adam_beta1, options.adam_beta2), options.adam_eps)

    def log_probs(self, sample, model=None):
        tokens = torch.tensor(sample.tokens)
        with _routed(model or self.model, sample.rollout_routed_experts):
            logits = (model or self.model)(tokens[None, :-1]).logits[0, -sample.response_length :]
        is_sft = self.config.algorithm.loss_type == "sft_loss"
        table = (logits / (1 if is_sft else self.config.rollout.rollout_temperature)).log_softmax(-1)
        return table[range(len(table)), tokens[-sample.response_length :]], -(table.exp() * table).sum(-1)

    def train(self, samples):
        """Returns each step's loss and gradient norm. `gradients` are then those of the last, before clipping."""
        with torch.no_grad():
            old = [self.log_probs(sample)[0] for sample in samples]
        pairs, size = iter(zip(samples, old, strict=True)), self.config.training.global_batch_size
        results = []
        while step := list(itertools.islice(pairs, size)):
            sums = [(self._token_losses(sample, old) * torch.tensor(sample.loss_mask)).sum() for sample, old in step]
            counts = [sum(sample.loss_mask) for sample, _ in step]
            if self.config.algorithm.calculate_per_token_loss:
                loss = sum(sums) / sum(counts)
            else:
                means = [total / count for total, count in zip(sums, counts, strict=True) if count]
                loss = sum(means) / len(means)
            self.adam.zero_grad()
            loss.backward()
            trained = (pair for pair in self.model.named_parameters() if pair[1].requires_grad)
            self.gradients = self._as_stored({name: item.grad.clone() for name, item in trained})
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optimizer.clip_grad or 1e30)
            self.adam.step()
            results.append((loss.item(), norm.item()))
        return results

    def weights(self):
        biases = {name: item for name, item in self.model.named_buffers() if name.endswith("correction_bias")}
        tensors = {name: item.detach() for name, item in self.model.named_parameters()} | biases
        return self._as_stored(tensors) | self._vision

    def _as_stored(self, tensors):
        """Of a vision-language model, transformers loads only the language model, and shortens its names."""
        prefix = "model.language_model." if self._vision else "model."
        stored = {re.sub(r"^model\.", prefix, name): tensor for name, tensor in hf_named(tensors).items()}
        if self.model.config.model_type == "minimax_m2":
            for old, new in ("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"):
                stored = {name.replace(old, new): tensor for name, tensor in stored.items()}
        return stored

    def _token_losses(self, sample, old):
        options = self.config.algorithm
        log_probs, entropy = self.log_probs(sample)
        ratio = (log_probs - old).exp()
        bounded = ratio.clamp(1 - options.eps_clip, 1 + options.eps_clip_high)
        losses = torch.max(-ratio * sample.reward, -bounded * sample.reward) - options.entropy_coef * entropy
        if options.kl_loss_coef:
            gap = self.log_probs(sample, self.reference)[0].detach() - log_probs
            losses = losses + options.kl_loss_coef * (gap.exp() - 1 - gap)
        return losses


@contextlib.contextmanager
def _routed(model, experts):
    def choose(chosen, _router, _inputs, output):
        weights = output[0].softmax(-1).gather(1, chosen)
        return output[0], weights / weights.sum(1, keepdim=True), chosen

    def choose_by_sigmoid(chosen, logits):
        weights = logits.sigmoid().gather(1, chosen)
        return chosen, model.config.routed_scaling_factor * weights / weights.sum(1, keepdim=True)

    with contextlib.ExitStack() as hooks:
        for number, layer in enumerate(() if experts is None else model.model.layers):
            if hasattr(layer.mlp, "route_tokens_to_experts"):
                route = functools.partial(choose_by_sigmoid, experts[:, number])
                hooks.enter_context(mock.patch.object(layer.mlp, "route_tokens_to_experts", route))
            elif hasattr(layer.mlp, "gate"):
                hooks.enter_context(layer.mlp.gate.register_forward_hook(functools.partial(choose, experts[:, number])))
        yield


def train_both(trainer, plain, rounds, tolerance=1e-5, device="cpu"):
    """Compares losses, log-probs and gradient norms on the way, and the weights at the end."""
    for rollout_id in rounds:
        samples = make_samples(rollout_id)
        for sample in samples:
            sample.rollout_log_probs = plain.log_probs(sample)[0].tolist()
        trainer.wake(for_training=True)
        *steps, _ = trainer.train(rollout_id, shard_of(samples, plain.config, device))
        trainer.sleep()
        for metrics, expected in zip(steps, plain.train(samples), strict=True):
            found = metrics["train/loss"], metrics["train/grad_norm"]
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
            assert metrics["train/train_rollout_logprob_abs_diff"] < tolerance
    trainer.wake()
    torch.testing.assert_close(weights_of(trainer), plain.weights(), atol=tolerance, rtol=0)
    return steps
