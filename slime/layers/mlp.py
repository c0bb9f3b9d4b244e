"""The feed-forward blocks: a SwiGLU MLP, and a mixture of such MLPs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from slime.config.layout import ModelShard, Shard
from slime.layers.block import Block, Divisor, PassLayout
from slime.layers.weights import HfSlice, Size, StoredSlice, Weight, replicated, row_parallel, slice_of, weight_of

if TYPE_CHECKING:
    from torch import nn

    from slime.layers import inference
    from slime.layers.megatron.decoder import BuildContext

_ALIGNED_COLUMNS = 4  # a sync's checksums add up 8-byte words, which no shard may split
_ROUTING_SKEW = 2  # a rank's experts may get this many times their even share of the tokens


@dataclass(frozen=True)
class MLP(Block):
    hidden_size: int
    ffn_size: int
    hf_fused: bool = False  # Hugging Face stores the gate and up projections as one tensor
    hf_names: tuple[str, str, str] = field(default=("gate_proj", "up_proj", "down_proj"), compare=False)

    hf_name = "mlp"

    @property
    def active_ffn_size(self) -> int:
        return self.ffn_size

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        yield from self.sharded_weights(shard.tensor)

    def sharded_weights(self, shard: Shard) -> tuple[Weight, Weight]:
        size = self.ffn_size, self.hidden_size
        gate_name, up_name, down_name = (f"{name}.weight" for name in self.hf_names)
        gate, up = slice_of(gate_name, size, shard, 0), slice_of(up_name, size, shard, 0)
        # A rank holds its gate rows and then its up rows, while a checkpoint holds all gate rows first.
        fused_size, up_offset = (2 * self.ffn_size, self.hidden_size), (self.ffn_size + gate.offset[0], 0)
        if self.hf_fused:
            gate = replace(gate, name="gate_up_proj.weight", whole_shape=fused_size)
            up = replace(gate, offset=up_offset)
        slices = StoredSlice(gate.shape, gate.offset, (gate,)), StoredSlice(up.shape, up_offset, (up,))
        first = weight_of(slice_of("linear_fc1.weight", fused_size, shard, 0), *slices)
        return first, row_parallel("linear_fc2.weight", down_name, size[::-1], shard)

    def flags(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.ffn_size}

    def flops(self, length: int) -> int:
        return 2 * 3 * self.hidden_size * self.ffn_size

    def saved_activations(self, layout: PassLayout) -> float:
        return (3 if layout.is_fused else 4) * self.ffn_size / layout.shard.tensor.count

    def backward_buffers(self, tokens: int, layout: PassLayout) -> float:
        """Return the gradients that flow through the block, and that of its largest weight before it is added up."""
        return (3 * tokens + 2 * self.hidden_size) * self.ffn_size / layout.shard.tensor.count

    def prefill_activations(self, engine_tp_size: int) -> float:
        """Return what one engine rank holds for each token of a prefill."""
        return 3 * self.ffn_size / engine_tp_size

    def divisors(self, engine_tp_size: int) -> Iterator[Divisor]:
        for option in "tensor_model_parallel_size", "rollout_num_gpus_per_engine":
            yield Divisor(option, "MLP width", self.ffn_size // _ALIGNED_COLUMNS)

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.mlp import MLPModule

        return MLPModule(self, context)

    def build_inference(self) -> "inference.MLP":
        from slime.layers import inference

        return inference.MLP(self)


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token passes beside its routed experts. Tensor parallelism splits it like a dense one."""

    mlp: MLP
    hf_name: str = "shared_experts"
    is_gated: bool = False  # its output is scaled by the sigmoid of a projection of the token

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        yield from (weight.within("shared_experts", self.hf_name) for weight in self.mlp.weights(shard))
        if self.is_gated:
            size = 1, self.mlp.hidden_size
            yield replicated("shared_experts.gate_weight", "shared_expert_gate.weight", size, shard)

    def saved_activations(self, layout: PassLayout) -> float:
        ungated_output = self.mlp.hidden_size / layout.sequence_parallel_size if self.is_gated else 0
        return self.mlp.saved_activations(layout) + ungated_output


@dataclass(frozen=True)
class SigmoidRouter:
    """DeepSeek-V3's router. It scores each expert on its own, and a bias shifts which ones are chosen."""

    num_groups: int = 1
    top_groups: int = 1  # a token's experts come from only so many groups
    scale: float = 1.0  # of the experts' weights
    hf_bias_name: str = field(default="gate.e_score_correction_bias", compare=False)

    def flags(self) -> dict[str, Any]:
        return {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_num_groups": self.num_groups,
            "moe_router_group_topk": self.top_groups,
            "moe_router_topk_scaling_factor": self.scale,
        }


@dataclass(frozen=True)
class MoE(Block):
    """A mixture of experts. No token is dropped."""

    expert: MLP
    num_experts: int
    top_k: int
    normalizes_top_k: bool = True  # the weights of a token's experts add up to 1
    shared: SharedExpert | None = None
    sigmoid_router: SigmoidRouter | None = None  # without one, the router is a softmax
    hf_name: str = field(default="mlp", compare=False)

    @property
    def active_ffn_size(self) -> int:
        """The width of all the experts that one token passes."""
        return self.top_k * self.expert.ffn_size + (self.shared.mlp.ffn_size if self.shared else 0)

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        yield replicated("router.weight", "gate.weight", (self.num_experts, self.expert.hidden_size), shard)
        if router := self.sigmoid_router:
            bias = replicated("router.expert_bias", router.hf_bias_name, (self.num_experts,), shard)
            yield replace(bias, is_buffer=True)
        local = shard.experts.of(self.num_experts)
        for weight in self.expert.sharded_weights(shard.expert_tensor):
            experts = [
                weight.within("experts", f"experts.{index}", "experts.experts").stacked(index, self.num_experts)
                for index in local
            ]
            slices = tuple(item for expert in experts for item in expert.slices)
            yield replace(experts[0], shape=(len(local), *weight.shape), slices=slices, is_expert=True)
        if self.shared:
            yield from self.shared.weights(shard)

    def flags(self) -> dict[str, Any]:
        return (self.sigmoid_router.flags() if self.sigmoid_router else {}) | {
            "num_experts": self.num_experts,
            "moe_router_topk": self.top_k,
            "moe_ffn_hidden_size": self.expert.ffn_size,
            "moe_router_pre_softmax": not self.normalizes_top_k,
            "moe_shared_expert_intermediate_size": self.shared.mlp.ffn_size if self.shared else None,
            "moe_shared_expert_gate": bool(self.shared and self.shared.is_gated),
        }

    def flops(self, length: int) -> int:
        return 2 * self.expert.hidden_size * (3 * self.active_ffn_size + self.num_experts)

    def saved_activations(self, layout: PassLayout) -> float:
        routed = self.top_k * _skew(layout) * self.expert.saved_activations(layout) + self._dispatched(layout)
        return routed + (self.shared.saved_activations(layout) if self.shared else 0)

    def backward_buffers(self, tokens: int, layout: PassLayout) -> float:
        shard = layout.shard
        flowing = 3 * _skew(layout) * self.active_ffn_size / shard.tensor.count + self._dispatched(layout)
        largest = 2 * self.expert.hidden_size * self.expert.ffn_size * len(shard.experts.of(self.num_experts))
        return tokens * flowing + largest / shard.expert_tensor.count

    def prefill_activations(self, engine_tp_size: int) -> float:
        return 3 * self.active_ffn_size / engine_tp_size + self.top_k * self.expert.hidden_size

    def divisors(self, engine_tp_size: int) -> Iterator[Divisor]:
        yield Divisor("expert_model_parallel_size", "experts", self.num_experts)
        for option in "expert_tensor_parallel_size", "rollout_num_gpus_per_engine":
            yield Divisor(option, "MLP width", self.expert.ffn_size // _ALIGNED_COLUMNS)
        if self.shared:
            yield from self.shared.mlp.divisors(engine_tp_size)

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.mlp import MoEModule

        return MoEModule(self, context)

    def build_inference(self) -> "inference.MoE":
        from slime.layers import inference

        return inference.MoE(self)

    def _dispatched(self, layout: PassLayout) -> float:
        """Return the size of a token's copies on their way to the experts and back."""
        copies = (1 + _skew(layout)) * self.top_k * layout.shard.expert_tensor.count
        return copies * self.expert.hidden_size / layout.sequence_parallel_size


def unstacked_experts(name: str, shape: Size) -> dict[str, HfSlice]:
    """If a stored tensor holds a matrix of each expert, as in Qwen3.5's files, return those by their usual names."""
    module, _, stack = name.rpartition(".")
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(stack)
    if not parts or len(shape) != 3:
        return {}
    rows = shape[1] // len(parts)
    return {
        f"{module}.{expert}.{part}.weight": HfSlice(name, shape, (expert, index * rows, 0), (1, rows, shape[2]))
        for expert in range(shape[0])
        for index, part in enumerate(parts)
    }


def _skew(layout: PassLayout) -> int:
    return _ROUTING_SKEW if layout.shard.experts.count > 1 else 1
