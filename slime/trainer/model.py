"""One trainer's slice of Megatron's GPTModel, run on a packed row and giving log-probs or values."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from slime.config import Config, ModelShape
from slime.config.layout import ModelSlice, splits_sequences
from slime.data.packing import PackedRow
from slime.layers.kernels.attention import has_fast_dense_attention
from slime.layers.kernels.log_probs import Softmax, token_log_probs
from slime.layers.kernels.plain import Kernels
from slime.layers.kernels.tiled_attention import Block, are_faster, cut_into_blocks
from slime.layers.megatron.attention import PackedAttention, RowLayout, self_attention
from slime.layers.megatron.moe import MixtureOfExperts
from slime.memory.sizes import Placement, recomputation
from slime.models.rotary import rotary_frequencies
from slime.models.weight_map import Weight, model_weights
from slime.trainer.compat import accumulate_gradients_with
from slime.trainer.provider import provided_decoder

_PADDING_LOGIT = -1e9  # has no probability, and gives no NaN in an entropy


class PolicyModel(GPTModel):
    """Its parameters take no memory until `DataParallelPolicy` gives them their place."""

    decoder: Any

    def __init__(
        self, config: Config, shape: ModelShape, held: ModelSlice, placement: Placement, device: torch.device
    ) -> None:
        padded, kernels = shape.padded_vocab_size(held.tensor.count), _kernels(config)
        accumulate_gradients_with(kernels.accumulate_product)
        super().__init__(
            _transformer_config(config, shape, placement),
            TransformerBlockSubmodules([_layer_spec(shape, held, kernels)] * len(held.layers), layer_norm=_RmsNorm),
            vocab_size=padded,
            max_sequence_length=shape.max_position_embeddings,
            pre_process=held.layers.start == 0,
            post_process=held.layers.stop == shape.num_layers,
            position_embedding_type="none",  # a `RowLayout` has the rotation
            share_embeddings_and_output_weights=not shape.untie_embeddings_and_output_weights,
        )
        for layer in self.decoder.layers:
            layer.self_attention.forward = functools.partial(self_attention, layer.self_attention, kernels)
            if not shape.num_experts:
                layer.mlp.forward = functools.partial(_gated_mlp, layer.mlp, kernels)
        may_cut = config.training.fused_kernels and config.training.bf16 and config.parallel.context_parallel_size == 1
        key_heads = shape.num_query_groups // held.tensor.count
        self._cuts_rows = may_cut and has_fast_dense_attention(device, key_heads, shape.kv_channels)
        self._is_critic = shape.has_value_head
        if self._is_critic and self.post_process:
            self.output_layer = torch.nn.Linear(shape.hidden_size, 1, bias=False)
        if path := config.trainer_plugins.custom_model_provider_path:
            self.decoder = provided_decoder(path, self)
        for parameter in self.parameters():
            parameter.data = torch.zeros(1, dtype=self.config.params_dtype, device=device).expand(parameter.shape)
        self.weights: dict[Weight, torch.Tensor] = {
            weight: self.get_parameter(weight.name) for weight in model_weights(shape, held)
        }
        self._frequencies, self._tensor = rotary_frequencies(shape).to(device), held.tensor
        rows, self._tokens = held.tensor.of(padded), shape.vocab_size
        self._softmax = Softmax(
            range(shape.vocab_size)[rows.start : rows.stop],
            parallel_state.get_tensor_model_parallel_group(),
            config.rollout.rollout_temperature,
            config.training.logit_chunk_tokens,
            kernels,
        )
        self.replays = True
        if config.training.use_rollout_routing_replay and not self._is_critic:
            for number, layer in zip(held.layers, self.decoder.layers, strict=True):
                layer.register_forward_pre_hook(functools.partial(self._replay, number), with_kwargs=True)

    def setup_embeddings_and_output_layer(self) -> None:
        """Megatron would also send a tied table to the last stage, which here loads it like any other weight."""
        if self.share_embeddings_and_output_weights and self.pre_process != self.post_process:
            self.shared_embedding_or_output_weight().shared_embedding = True

    def forward(self, row: PackedRow, as_logits: bool = False) -> Any:
        """Before the last stage, the hidden states. There, tensors with an entry for each response token of the row.

        Those are log-probs and entropy, or a critic's values, or logits. They are 0 for a token that is not trained.
        """
        layout = RowLayout(row, self._frequencies, self.config.params_dtype, self._blocks(row))
        embedded = self._embed(row.tokens)[:, None] if self.pre_process else None
        hidden = self.decoder(embedded, attention_mask=None, packed_seq_params=layout)
        if not self.post_process:
            return hidden
        if self.config.sequence_parallel:  # all trainers have the whole of a critic's head, and so the same gradient
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, not self._is_critic)
        elif not self._is_critic:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        outputs = self._outputs(hidden.squeeze(1)[row.trained_rows], row.targets, as_logits)
        wholes = (own.new_zeros(row.response_tokens, *own.shape[1:]).index_copy(0, row.trained, own) for own in outputs)
        # Each trainer of a context computes the whole loss, and passes back the gradient of its own tokens.
        context = parallel_state.get_context_parallel_group()
        return [tensor_parallel.reduce_from_tensor_model_parallel_region(whole, context) for whole in wholes]

    @torch.no_grad()
    def embeddings(self, tokens: torch.Tensor) -> torch.Tensor:
        """Of all tokens, on each trainer that shares the table."""
        return self.of_all_tokens(self._embed(tokens))

    def of_all_tokens(self, own: torch.Tensor) -> torch.Tensor:
        """Under sequence parallelism, a trainer has only some of them."""
        return tensor_parallel.gather_from_sequence_parallel_region(own) if self.config.sequence_parallel else own

    @torch.no_grad()
    def whole_head(self) -> torch.Tensor:
        """Without padding, on each trainer that shares it."""
        return tensor_parallel.gather_from_sequence_parallel_region(self._head().data)[: self._tokens]

    def _blocks(self, row: PackedRow) -> list[Block]:
        """None where the packed kernel is to take the whole row."""
        lengths, heads = (row.query_lengths, row.key_lengths), self.config.num_attention_heads // self._tensor.count
        blocks = cut_into_blocks(*lengths) if self._cuts_rows else []
        return blocks if are_faster(blocks, *lengths, heads) else []

    def _head(self) -> Any:
        return (
            self.shared_embedding_or_output_weight() if self.output_layer.weight is None else self.output_layer.weight
        )

    def _outputs(self, hidden: torch.Tensor, targets: torch.Tensor, as_logits: bool) -> Sequence[torch.Tensor]:
        head = self._head()
        if self._is_critic:
            return [hidden.float() @ head[0].float()]
        count = len(self._softmax.ids)
        if as_logits:
            padding = len(head) - count if self._tensor.count > 1 else 0
            return [torch.nn.functional.pad((hidden @ head[:count].T).float(), (0, padding), value=_PADDING_LOGIT)]
        gradient = head.main_grad[:count] if torch.is_grad_enabled() else None
        return token_log_probs(hidden, targets, head[:count], gradient, self._softmax)

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        table = self.embedding.word_embeddings.weight
        if self._tensor.count == 1:
            return _look_up(table, tokens)
        rows = tokens - self._tensor.index * len(table)
        own = rows.clamp(0, len(table) - 1)
        embedded = _look_up(table, own) * (own == rows)[:, None]
        if self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(embedded)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(embedded)

    def _replay(self, number: int, layer: Any, _: Any, keywords: dict[str, Any]) -> None:
        """Megatron hands the row to a layer, again when it recomputes it, but not on to the layer's MLP."""
        if self.replays:
            chosen = keywords["packed_seq_params"].row.experts[:, number]
            layer.mlp.replayed = chosen.chunk(self._tensor.count)[self._tensor.index]


def _look_up(table: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Autograd would make a gradient of the whole table, nearly all zeros, for each micro-batch."""

    def accumulate(leaf: torch.Tensor) -> None:
        assert leaf.grad is not None
        if leaf.is_cuda:  # on each device, the one of the two that is deterministic
            table.main_grad.index_put_((tokens,), leaf.grad.float(), accumulate=True)
        else:
            table.main_grad.index_add_(0, tokens, leaf.grad.float())
        leaf.grad = None

    embedded = table.detach()[tokens]
    if torch.is_grad_enabled():
        embedded.requires_grad_().register_post_accumulate_grad_hook(accumulate)
    return embedded


class _RmsNorm(torch.nn.RMSNorm):
    """Megatron's own wrapper refuses sequence parallelism, and prefers Transformer Engine or Apex if it finds them."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


def _kernels(config: Config) -> Kernels:
    if not config.training.fused_kernels:
        return Kernels()
    from slime.layers.kernels.fused import FusedKernels  # Triton comes only with a CUDA build of torch

    return FusedKernels()


def _gated_mlp(mlp: MLP, kernels: Kernels, hidden: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
    return mlp.linear_fc2(kernels.swiglu(mlp.linear_fc1(hidden)[0]))


def _layer_spec(shape: ModelShape, held: ModelSlice, kernels: Kernels) -> ModuleSpec:
    layer = get_gpt_layer_local_spec(qk_layernorm=shape.qk_layernorm, normalization="RMSNorm")
    parts, attention = layer.submodules, layer.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    parts.input_layernorm = parts.pre_mlp_layernorm = _RmsNorm
    if shape.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = _RmsNorm
    if shape.num_experts:
        parts.mlp = ModuleSpec(MixtureOfExperts, params={"shape": shape, "held": held, "kernels": kernels})
    return layer


def _transformer_config(config: Config, shape: ModelShape, placement: Placement) -> TransformerConfig:
    training, parallel = config.training, config.parallel
    recompute: dict[str, Any] = {}
    if chosen := recomputation(config, placement):
        recompute = {"recompute_granularity": "full", "recompute_method": chosen[0], "recompute_num_layers": chosen[1]}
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
        pipeline_dtype=getattr(torch, training.dtype),
        tensor_model_parallel_size=parallel.tensor_model_parallel_size,
        sequence_parallel=splits_sequences(parallel, shape),
        context_parallel_size=parallel.context_parallel_size,
        pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
        num_layers_in_first_pipeline_stage=parallel.decoder_first_pipeline_num_layers,
        num_layers_in_last_pipeline_stage=parallel.decoder_last_pipeline_num_layers,
        variable_seq_lengths=True,
        gradient_accumulation_fusion=True,
        moe_token_dispatcher_type="alltoall",  # unused, but the default refuses variable lengths
        use_cpu_initialization=True,
        perform_initialization=False,
        # The loss comes with its divisor applied, so Megatron must sum over micro-batches and ranks, and not scale.
        calculate_per_token_loss=True,
        finalize_model_grads_func=lambda chunks, _token_count, **options: finalize_model_grads(chunks, **options),
        **recompute,
    )
