"""Megatron's GPTModel, run on a packed row and giving log-probs."""

from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from slime.algorithms.log_probs import token_log_probs
from slime.backends.megatron_utils.attention import PackedAttention, RowLayout, rotary_frequencies
from slime.backends.megatron_utils.packing import PackedRow
from slime.config import Config, ModelShape
from slime.models.weight_map import Weight, model_weights


class PolicyModel(GPTModel):
    """Its parameters take no memory until `DataParallelPolicy` gives them their place."""

    def __init__(self, config: Config, shape: ModelShape, device: torch.device) -> None:
        layer = get_gpt_layer_local_spec(qk_layernorm=shape.qk_layernorm, normalization="RMSNorm")
        parts, attention = layer.submodules, layer.submodules.self_attention.submodules
        attention.core_attention = PackedAttention
        super().__init__(
            _transformer_config(config, shape),
            # Left to itself, Megatron would take the last norm from Transformer Engine or Apex if it finds them.
            TransformerBlockSubmodules([layer] * shape.num_layers, layer_norm=parts.input_layernorm),
            vocab_size=shape.padded_vocab_size,
            max_sequence_length=shape.max_position_embeddings,
            position_embedding_type="none",  # `PackedAttention` rotates
            share_embeddings_and_output_weights=not shape.untie_embeddings_and_output_weights,
        )
        for parameter in self.parameters():
            parameter.data = torch.zeros(1, dtype=self.config.params_dtype, device=device).expand(parameter.shape)
        self.weights: dict[Weight, torch.Tensor] = {
            weight: self.get_parameter(weight.name) for weight in model_weights(shape)
        }
        self._frequencies = rotary_frequencies(shape).to(device)
        self._unpadded = slice(shape.vocab_size)
        self._temperature, self._chunk_tokens = config.rollout.rollout_temperature, config.training.logit_chunk_tokens

    def forward(self, row: PackedRow) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probs of the trained tokens, and the entropy at each."""
        layout = RowLayout(row, self._frequencies, self.config.params_dtype)
        hidden = self.decoder(self._embed(row.tokens)[:, None], attention_mask=None, packed_seq_params=layout)
        head = (
            self.shared_embedding_or_output_weight() if self.output_layer.weight is None else self.output_layer.weight
        )
        head_grad = head.main_grad[self._unpadded] if torch.is_grad_enabled() else None
        return token_log_probs(
            hidden.squeeze(1)[row.trained_rows],
            row.targets,
            head[self._unpadded],
            head_grad,
            self._temperature,
            self._chunk_tokens,
        )

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """Autograd would make a gradient of the whole table, nearly all zeros, for each micro-batch."""
        table = self.embedding.word_embeddings.weight
        embedded = table.detach()[tokens]
        if torch.is_grad_enabled():

            def accumulate(leaf: torch.Tensor) -> None:
                assert leaf.grad is not None
                if leaf.is_cuda:  # on each device, the one of the two that is deterministic
                    table.main_grad.index_put_((tokens,), leaf.grad.float(), accumulate=True)
                else:
                    table.main_grad.index_add_(0, tokens, leaf.grad.float())
                leaf.grad = None

            embedded.requires_grad_().register_post_accumulate_grad_hook(accumulate)
        return embedded


class DataParallelPolicy(DistributedDataParallel):
    """Puts all weights in one flat buffer, and all gradients, in float32, in another."""

    def __init__(self, model: PolicyModel) -> None:
        options = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        super().__init__(model.config, options, model)
        [self.flat] = self.buffers

    # Alone, a trainer has nothing to exchange, but a collective would still copy the buffer or set up NCCL.
    def finish_grad_sync(self, *args: Any, **kwargs: Any) -> None:
        if self.dp_group.size() > 1:
            super().finish_grad_sync(*args, **kwargs)

    def start_param_sync(self, *args: Any, **kwargs: Any) -> None:
        if self.dp_group.size() > 1:
            super().start_param_sync(*args, **kwargs)


def _transformer_config(config: Config, shape: ModelShape) -> TransformerConfig:
    training = config.training
    recompute: dict[str, Any] = {}
    if training.recompute_granularity:
        recompute = training.model_dump(include={"recompute_granularity", "recompute_method", "recompute_num_layers"})
    return TransformerConfig(
        num_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.ffn_hidden_size,
        num_attention_heads=shape.num_attention_heads,
        num_query_groups=shape.num_query_groups,
        kv_channels=shape.kv_channels,
        normalization="RMSNorm",
        layernorm_epsilon=shape.norm_epsilon,
        qk_layernorm=shape.qk_layernorm,
        add_qkv_bias=shape.add_qkv_bias,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=training.bf16,
        params_dtype=getattr(torch, training.dtype),
        use_cpu_initialization=True,
        perform_initialization=False,
        # The loss comes with its divisor applied, so Megatron must sum over micro-batches and ranks, and not scale.
        calculate_per_token_loss=True,
        finalize_model_grads_func=lambda chunks, _token_count, **options: finalize_model_grads(chunks, **options),
        **recompute,
    )
