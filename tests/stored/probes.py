"""Plugins that record what a run hands them. Each writes a JSON file to `handed/` in the run's folder."""

import functools
import json
import pkgutil
from pathlib import Path

import torch

from slime.backends.megatron_utils.loss import get_log_probs_and_entropy
from slime.rollout.sglang_rollout import GenerateState, generate_rollout
from slime.utils.data import Dataset


def _has(value, attribute):
    try:
        functools.reduce(getattr, attribute.split("."), value)
    except AttributeError:
        return False
    return True


def _write(args, name, record):
    path = Path(args.run_dir, "handed", f"{name}.json")
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record))


def _record(args, name, value, classes, attributes):
    """Records which of these classes the value is an instance of, and which of these attributes it has."""
    found = [path for path in classes.split() if isinstance(value, pkgutil.resolve_name(path))]
    _write(args, name, {"classes": found, "attributes": [item for item in attributes.split() if _has(value, item)]})


def _record_keys(args, name, columns):
    _write(args, name, {"keys": sorted(columns)})


async def reward(args, sample, **kwargs):
    """Constant, so that the metrics' names do not depend on what was sampled."""
    _record(args, "sample", sample, "slime.utils.types.Sample slime.core.sample.Sample", "spec_info prefix_cache_info")
    sample.metadata["round_number"] = 1
    return 1


def rollout(args, rollout_id, data_source, evaluation=False):
    source = "slime.rollout.data_source.RolloutDataSourceWithBuffer"
    _record(args, "data_source", data_source, source, "args buffer metadata")
    state = "slime.rollout.sglang_rollout.GenerateState"
    _record(args, "state", GenerateState(args), state, "args tokenizer processor sampling_params semaphore aborted")
    _record_keys(args, "sampling_params", GenerateState(args).sampling_params)
    dataset = Dataset(args.prompt_data, None, None, None, prompt_key=args.input_key)
    _record(args, "dataset", dataset, "slime.utils.data.Dataset", "samples origin_samples seed epoch_id")
    return generate_rollout(args, rollout_id, data_source, evaluation)


def postprocess(args, rollout_id, rollout_data):
    _record_keys(args, "rollout_data", rollout_data)


def before_step(args, rollout_id, step_id, model, optimizer, opt_param_scheduler):
    [wrapper] = model
    _record(
        args,
        "model_wrapper",
        wrapper,
        """slime.backends.megatron_utils.data_parallel.DataParallelPolicy
        megatron.core.distributed.DistributedDataParallel""",
        "module config ddp_config buffers expert_parallel_buffers zero_grad_buffer",
    )
    _record(
        args,
        "model",
        wrapper.module,
        "slime.backends.megatron_utils.model.PolicyModel megatron.core.models.gpt.GPTModel",
        """config vocab_size pre_process post_process share_embeddings_and_output_weights embedding.word_embeddings
        decoder.layers decoder.final_layernorm output_layer""",
    )
    _write(args, "parameters", {"keys": sorted(name for name, _ in wrapper.named_parameters() if ".0." in name)})
    _record(args, "parameter", next(wrapper.parameters()), "torch.nn.Parameter", "main_grad")
    _record(
        args,
        "optimizer",
        optimizer,
        "slime.backends.megatron_utils.optimizer.PolicyOptimizer megatron.core.optimizer.DistributedOptimizer",
        "param_groups optimizer config.clip_grad step zero_grad",
    )
    adam = "slime.backends.megatron_utils.optimizer.PiecewiseAdamW torch.optim.AdamW"
    _record(args, "inner_optimizer", optimizer.optimizer, adam, "param_groups")
    _record_keys(args, "param_group", optimizer.param_groups[0].keys() & {"params", "lr", "betas", "weight_decay"})
    scheduler = "megatron.core.optimizer_param_scheduler.OptimizerParamScheduler"
    _record(args, "scheduler", opt_param_scheduler, scheduler, "num_steps max_lr min_lr get_lr")

    def before_layer(layer, _, keywords):
        layout = "slime.backends.megatron_utils.attention.RowLayout"
        _record_packing(args, "packed_seq_params_of_a_layer", keywords["packed_seq_params"], layout)

    wrapper.module.decoder.layers[0].register_forward_pre_hook(before_layer, with_kwargs=True)


def _record_packing(args, name, value, own_class=""):
    classes = f"{own_class} megatron.core.packed_seq_params.PackedSeqParams"
    _record(args, name, value, classes, "qkv_format cu_seqlens_q cu_seqlens_kv max_seqlen_q max_seqlen_kv")


def loss(args, batch, logits, sum_of_sample_mean):
    _record_keys(args, "batch", batch)
    _record_packing(args, "packed_seq_params", batch["packed_seq_params"])
    columns = {name: batch[name] for name in ("unconcat_tokens", "total_lengths", "response_lengths")}
    _, outputs = get_log_probs_and_entropy(logits, args=args, with_entropy=True, **columns)
    _record_keys(args, "log_probs_and_entropy", outputs)
    value = -sum_of_sample_mean(torch.cat(outputs["log_probs"]))
    return value, {"custom": value.detach()}
