"""A user's plugins for the rank, written against THUDM/slime's contracts."""

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from slime.backends.megatron_utils.cp_utils import all_gather_with_cp
from slime.backends.megatron_utils.loss import get_log_probs_and_entropy

calls = []


def sft_with_entropy(args, batch, logits, sum_of_sample_mean):
    assert (logits.dtype, logits.shape[:2]) == (torch.float32, batch["tokens"].shape)
    assert batch["values"] is None
    predicted = batch["tokens"].roll(-1, 1)[batch["full_loss_masks"] == 1]
    samples = zip(batch["unconcat_tokens"], batch["loss_masks"], strict=True)
    assert torch.equal(predicted, torch.cat([tokens[-len(mask) :][mask == 1] for tokens, mask in samples]))
    lengths = {name: batch[name] for name in ("unconcat_tokens", "total_lengths", "response_lengths")}
    _, found = get_log_probs_and_entropy(logits, args=args, with_entropy=True, **lengths)
    whole = map(all_gather_with_cp, found["log_probs"], batch["total_lengths"], batch["response_lengths"])
    entropy = sum_of_sample_mean(torch.cat(found["entropy"]))
    return -sum_of_sample_mean(torch.cat(list(whole))) - 0.5 * entropy, {"entropy": entropy.detach()}


def advantage_by_position(args, rollout_data):
    assert [len(kl) for kl in rollout_data["kl"]] == rollout_data["response_lengths"]
    pairs = zip(rollout_data["rewards"], rollout_data["log_probs"], strict=True)
    rollout_data["advantages"] = [reward + 0.1 * log_probs.cumsum(0) for reward, log_probs in pairs]
    rollout_data["returns"] = rollout_data["advantages"]


def no_advantages(args, rollout_data):
    pass


def mask_first_tokens(args, rollout_id, rollout_data):
    assert rollout_data["local_raw_reward"] == rollout_data["rewards"]
    for mask in rollout_data["loss_masks"]:
        mask[0] = 0


def reject_last_tokens(
    args, *, pg_loss, train_log_probs, rollout_log_probs, loss_masks, total_lengths, response_lengths
):
    masks = [torch.cat([mask[:-1], mask[-1:] * 0]) for mask in loss_masks]
    return 2 * pg_loss, masks, {"twos": torch.full_like(pg_loss, 2)}


def constant_divisor(total_lengths, response_lengths, loss_masks, calculate_per_token_loss):
    return lambda values: (values * torch.cat(loss_masks)).sum() / 10


def note_pass(args, model, store_prefix):
    calls.append((store_prefix, len(model)))


def tiny_qwen3(pre_process, post_process, dropout=0.0, ffn=96):
    sizes = {"num_layers": 7, "hidden_size": 64, "num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 32}
    config = TransformerConfig(
        **sizes,
        ffn_hidden_size=ffn,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        qk_layernorm=True,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=dropout,
        attention_dropout=0.0,
        use_cpu_initialization=True,
    )
    spec = get_gpt_layer_local_spec(qk_layernorm=True, normalization="RMSNorm")
    model = GPTModel(config, spec, 512, 64, pre_process, post_process, position_embedding_type="none")
    model.decoder.layers[0].register_forward_hook(lambda *_: calls.append("layer"))
    return model


def with_dropout(pre_process, post_process, vp_stage):
    return tiny_qwen3(pre_process, post_process, dropout=0.1)


def too_wide(pre_process, post_process):
    return tiny_qwen3(pre_process, post_process, ffn=128)
