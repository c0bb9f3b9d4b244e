"""One rank's shard of Megatron's GPTModel, which turns a packed sequence into log-probs or values."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from slime.config import Config
from slime.config.layout import ModelShard
from slime.core.errors import UsageError
from slime.core.plugins import load_function
from slime.data.packing import PackedSequence
from slime.layers.fp8 import quantized_slices
from slime.layers.kernels.fp8_gemms import Fp8Kernels
from slime.layers.kernels.log_probs import Softmax, token_log_probs
from slime.layers.kernels.plain import Kernels
from slime.layers.megatron.attention import AttentionMetadata
from slime.layers.megatron.decoder import BuildContext, config_options, layer_spec, norm_module
from slime.layers.megatron.fp8 import Fp8Layers
from slime.layers.megatron.lora import Adapters, take_over_forward
from slime.layers.megatron.mlp import WithLoss
from slime.layers.weights import Weight
from slime.memory.sizes import Placement, recomputation
from slime.models import ModelSpec
from slime.models.layout import uses_sequence_parallel
from slime.trainer.compat import accumulate_gradients_with
from slime.trainer.mtp import MTPLoss, embedding_for_last_stage
from slime.trainer.routing import Routing
from slime.trainer.vision import ImageFeatures

_MUST_AGREE = ("params_dtype", "sequence_parallel", "hidden_dropout", "attention_dropout")
_PADDING_LOGIT = -1e9  # has no probability, and gives no NaN in an entropy


class PolicyModel(GPTModel):
    """A GPTModel built from a `ModelSpec`. Its parameters take no memory until `DataParallelPolicy` allocates them."""

    decoder: Any

    def __init__(
        self, config: Config, spec: ModelSpec, shard: ModelShard, placement: Placement, device: torch.device
    ) -> None:
        padded, kernels = spec.embedding.padded_vocab_size(shard.tensor.count), _kernels(config)
        accumulate_gradients_with(kernels.accumulate_gemm)
        training, layers = config.training, [spec.layers[number] for number in shard.layers]
        may_use_cudnn = training.fused_kernels and training.bf16 and config.parallel.context_parallel_size == 1
        context = BuildContext(_transformer_config(config, spec, placement), shard, kernels, device, may_use_cudnn)
        super().__init__(
            context.config,
            TransformerBlockSubmodules(
                [layer_spec(layer, context) for layer in layers], layer_norm=norm_module(spec.norm.zero_centered)
            ),
            vocab_size=padded,
            max_sequence_length=spec.max_position_embeddings,
            pre_process=shard.layers.start == 0,
            post_process=shard.layers.stop == spec.num_layers,
            position_embedding_type="none",  # each attention block rotates its own heads
            share_embeddings_and_output_weights=spec.head.is_tied,
        )
        self._is_critic = spec.is_critic
        if self._is_critic and self.post_process:
            self.output_layer = torch.nn.Linear(spec.hidden_size, 1, bias=False)
        if path := config.trainer_plugins.custom_model_provider_path:
            self.decoder = _provided_decoder(path, self)
        self.mtp_weights = spec.mtp_weights(shard) if training.enable_mtp_training else []
        if spec.mtp and self.mtp_weights:
            self.mtp = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([spec.mtp.build(context)])})
        self._mtp_step: tuple[MTPLoss, Any] | None = None  # with the embedding
        self.image_features: ImageFeatures | None = None
        if spec.tower and self.pre_process:
            self.visual = spec.tower.build(device)
            self.image_features = ImageFeatures(
                self.visual, self.decoder.layers, shard.tensor, self.config.sequence_parallel
            )
            self.config.finalize_model_grads_func = self.image_features.before(self.config.finalize_model_grads_func)
        self.adapters = Adapters(self, spec.adapters(shard), spec.lora, context)
        for parameter in self.parameters():
            parameter.data = torch.zeros(1, dtype=self.config.params_dtype, device=device).expand(parameter.shape)
        weights = spec.weights(shard) + self.mtp_weights + self.adapters.weights
        self.weights: dict[Weight, torch.Tensor] = {
            weight: self.get_parameter(weight.name) for weight in weights if not weight.is_buffer
        }
        for weight, tensor in self.weights.items():
            tensor.requires_grad_(not weight.is_frozen)
            if weight.is_frozen and weight.is_linear:
                take_over_forward(self.get_submodule(weight.name.removesuffix(".weight")))
        in_fp8 = [own for own in spec.weights(shard) if config.precision.fp8_format and quantized_slices([own])]
        self.fp8 = Fp8Layers(self, in_fp8, _fp8_kernels(config), device, config.precision.fp8_forward)
        self.fp32_buffers = {weight: self.get_buffer(weight.name) for weight in weights if weight.is_buffer}
        self.tensors = self.weights | self.fp32_buffers
        self._tensor = shard.tensor
        rows, self._tokens = shard.tensor.of(padded), spec.vocab_size
        self._softmax = Softmax(
            range(spec.vocab_size)[rows.start : rows.stop],
            parallel_state.get_tensor_model_parallel_group(),
            config.loss_temperature,
            config.training.logit_chunk_tokens,
            kernels,
            trains_entropy=bool(config.algorithm.entropy_coef),
            keeps_logits=placement.keeps_logits,
        )
        self.routing = Routing(config, spec, shard, self.decoder.layers)

    def setup_embeddings_and_output_layer(self) -> None:
        """Mark a tied embedding as shared. Megatron would also send it to the last stage, which here loads it."""
        if self.share_embeddings_and_output_weights and self.pre_process != self.post_process:
            self.shared_embedding_or_output_weight().shared_embedding = True

    def forward(self, packed: PackedSequence, as_logits: bool = False) -> Any:
        """Return the hidden states or, on the last stage, tensors with an entry for each response token.

        Those are log-probs and entropy, or a critic's values, or logits. They are 0 for a token that is not trained.
        """
        embedded = self._embed(packed.tokens)[:, None] if self.pre_process else None
        if self.image_features and embedded is not None:
            embedded = self.image_features.embed(embedded, packed.images)
        metadata = AttentionMetadata(packed)
        hidden = self.decoder(embedded, attention_mask=None, packed_seq_params=metadata)
        if not self.post_process:
            return hidden
        if self._mtp_step and torch.is_grad_enabled():
            hidden = WithLoss.apply(hidden, self._mtp_loss(hidden.detach(), metadata, *self._mtp_step))
        if self.config.sequence_parallel:  # all ranks have the whole of a critic's head, and so the same gradient
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, not self._is_critic)
        elif not self._is_critic:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        outputs = self._outputs(hidden.squeeze(1)[packed.trained_rows], packed.targets, as_logits)
        wholes = (
            own.new_zeros(packed.response_tokens, *own.shape[1:]).index_copy(0, packed.trained, own) for own in outputs
        )
        # Each rank of a context computes the whole loss, and passes back the gradient of its own tokens.
        context = parallel_state.get_context_parallel_group()
        return [tensor_parallel.reduce_from_tensor_model_parallel_region(whole, context) for whole in wholes]

    @contextlib.contextmanager
    def untempered(self) -> Iterator[None]:
        """Compute log-probs at temperature 1 within this context."""
        tempered, self._softmax = self._softmax, dataclasses.replace(self._softmax, temperature=1.0)
        try:
            yield
        finally:
            self._softmax = tempered

    @torch.no_grad()
    def embeddings(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the embeddings of all `tokens`, on each tensor-parallel rank."""
        return self.of_all_tokens(self._embed(tokens))

    def of_all_tokens(self, own: torch.Tensor) -> torch.Tensor:
        """Gather `own` along the sequence, of which a rank has only a slice under sequence parallelism."""
        return tensor_parallel.gather_from_sequence_parallel_region(own) if self.config.sequence_parallel else own

    @torch.no_grad()
    def whole_head(self) -> torch.Tensor:
        """Return the LM head's whole weight, without padding, on each tensor-parallel rank."""
        return tensor_parallel.gather_from_sequence_parallel_region(self._head().data)[: self._tokens]

    @contextlib.contextmanager
    def adding_mtp_loss(self, loss: MTPLoss) -> Iterator[None]:
        """Let the passes within the context train the MTP layer too. All ranks call this."""
        embedding = self.embedding.word_embeddings.weight.data if self.pre_process else None
        head = self._head().data if self.post_process else None
        self._mtp_step = (
            loss,
            head if self.share_embeddings_and_output_weights else embedding_for_last_stage(embedding, head),
        )
        try:
            yield
        finally:
            self._mtp_step = None

    def _mtp_loss(
        self, hidden: torch.Tensor, metadata: AttentionMetadata, loss: MTPLoss, embedding: Any
    ) -> torch.Tensor:
        next_tokens, rows, targets = loss.look_ahead(metadata.packed)
        with torch.no_grad():
            embedded = self._embed(next_tokens, embedding)[:, None]
        hidden = self.get_submodule("mtp.layers.0")(hidden, embedded, metadata)
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        head, softmax = self._head()[: len(self._softmax.ids)], dataclasses.replace(self._softmax, temperature=1.0)
        return loss.add(token_log_probs(hidden.squeeze(1)[rows], targets, head, None, softmax)[0])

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
        gradient = head.main_grad[:count] if torch.is_grad_enabled() and head.requires_grad else None
        return token_log_probs(hidden, targets, head[:count], gradient, self._softmax)

    def _embed(self, tokens: torch.Tensor, embedding: Any = None) -> torch.Tensor:
        embedding = self.embedding.word_embeddings.weight if embedding is None else embedding
        if self._tensor.count == 1:
            return _look_up(embedding, tokens)
        rows = tokens - self._tensor.index * len(embedding)
        own = rows.clamp(0, len(embedding) - 1)
        embedded = _look_up(embedding, own) * (own == rows)[:, None]
        if self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(embedded)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(embedded)


def _look_up(embedding: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Embed `tokens`, and add their gradient into `main_grad`.

    Autograd would make a gradient of the whole embedding, nearly all zeros, for each micro-batch.
    """

    def accumulate(leaf: torch.Tensor) -> None:
        assert leaf.grad is not None
        if leaf.is_cuda:  # on each device, the one of the two that is deterministic
            embedding.main_grad.index_put_((tokens,), leaf.grad.float(), accumulate=True)
        else:
            embedding.main_grad.index_add_(0, tokens, leaf.grad.float())
        leaf.grad = None

    embedded = embedding.detach()[tokens]
    if torch.is_grad_enabled():
        embedded.requires_grad_()  # also if the embedding is frozen, or recomputed layers would have no backward pass
        if embedding.requires_grad:
            embedded.register_post_accumulate_grad_hook(accumulate)
    return embedded


def _provided_decoder(path: str, ours: GPTModel) -> Any:
    """Return the layers that a user's function builds. Checkpoints and engines know only the weights of `ours`."""
    provider, stage = load_function(path), {"pre_process": ours.pre_process, "post_process": ours.post_process}
    model = provider(**stage, **({"vp_stage": None} if "vp_stage" in inspect.signature(provider).parameters else {}))
    flag = f"--custom-model-provider-path {path}"
    if not isinstance(model, GPTModel) or type(model).forward is not GPTModel.forward:
        raise UsageError(f"{flag} must return a GPTModel with Megatron's own forward. Put changes in its layers.")
    for name in _MUST_AGREE:
        if (value := getattr(model.config, name)) != (wanted := getattr(ours.config, name)):
            raise UsageError(f"{flag} gives a model with {name}={value}, and this run needs {wanted}.")
    found, expected = ({(name, item.shape) for name, item in each.decoder.named_parameters()} for each in (model, ours))
    if different := sorted(found ^ expected):
        raise UsageError(f"{flag} gives layers whose weights are not those of --hf-checkpoint: see {different[0][0]}.")
    for layer, own in zip(model.decoder.layers, ours.decoder.layers, strict=True):
        layer.self_attention.core_attention = own.self_attention.core_attention
    return model.decoder


def _kernels(config: Config) -> Kernels:
    if not config.training.fused_kernels:
        return Kernels()
    from slime.layers.kernels.fused import FusedKernels  # Triton comes only with a CUDA build of torch

    return FusedKernels()


def _fp8_kernels(config: Config) -> Fp8Kernels:
    if not (config.precision.fp8_format and config.training.fused_kernels):
        return Fp8Kernels()
    if torch.cuda.get_device_capability()[0] != 9:
        raise UsageError(
            "--fp8-format needs a Hopper GPU, for cuBLAS's block-wise GEMM. "
            f"This is an {torch.cuda.get_device_name()}, so leave the flag out."
        )
    from slime.layers.kernels.fp8_fused import FusedFp8Kernels

    return FusedFp8Kernels()


def _transformer_config(config: Config, spec: ModelSpec, placement: Placement) -> TransformerConfig:
    training, parallel = config.training, config.parallel
    recompute: dict[str, Any] = {}
    if chosen := recomputation(config, placement):
        recompute = {"recompute_granularity": "full", "recompute_method": chosen[0], "recompute_num_layers": chosen[1]}
    return TransformerConfig(
        num_layers=spec.num_layers,
        hidden_size=spec.hidden_size,
        **config_options(spec.flags()),
        normalization="RMSNorm",
        layernorm_epsilon=spec.norm.eps,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=training.bf16,
        params_dtype=getattr(torch, training.dtype),
        pipeline_dtype=getattr(torch, training.dtype),
        tensor_model_parallel_size=parallel.tensor_model_parallel_size,
        sequence_parallel=uses_sequence_parallel(parallel, spec),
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
