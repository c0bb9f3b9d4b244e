"""The one mapping between Megatron's parameters, torch_dist keys and Hugging Face tensors.

It works both ways, for a whole model and for any trainer's slice of one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from slime.config.layout import Cut, ModelSlice
from slime.config.shape import ModelShape

if TYPE_CHECKING:
    import torch

Size = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """A box of a Hugging Face tensor."""

    name: str
    whole_shape: Size
    offset: Size
    shape: Size

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a parameter that are one box of its stored tensor.

    They form `groups` equal runs, and each run holds a share of each part in turn. Rows left over are padding.
    """

    shape: Size
    stored_offset: Size
    parts: tuple[Part, ...]
    groups: int = 1

    @property
    def unpadded_rows(self) -> int:
        return sum(part.shape[0] for part in self.parts)


@dataclass(frozen=True)
class Weight:
    """A parameter as one trainer has it."""

    name: str
    shape: Size
    key: str  # in torch_dist, where layers, and then experts, are stacked along the first axes
    stored_shape: Size
    blocks: tuple[Block, ...] = field(compare=False)
    layer: int | None = None  # in the whole model
    is_expert: bool = False
    is_copy: bool = False  # another slice of the model has the same values, and speaks for them

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def block_views(self, tensor: "torch.Tensor") -> Iterator[tuple[Block, "torch.Tensor"]]:
        flats = tensor.view(-1).split([math.prod(block.shape) for block in self.blocks])
        return ((block, flat.view(block.shape)) for block, flat in zip(self.blocks, flats, strict=True))

    def hf_views(self, tensor: "torch.Tensor") -> dict[Part, "torch.Tensor"]:
        """Views to read or write. With several groups, a view has a first axis for them."""
        found: dict[Part, torch.Tensor] = {}
        for block, view in self.block_views(tensor):
            rows, counts = view[: block.unpadded_rows], [part.shape[0] // block.groups for part in block.parts]
            views = rows.split(counts) if block.groups == 1 else rows.unflatten(0, (block.groups, -1)).split(counts, 1)
            found |= {part: view for part, view in zip(block.parts, views, strict=True) if part.shape[0]}
        return found


def model_weights(shape: ModelShape, held: ModelSlice | None = None) -> list[Weight]:
    held = held or ModelSlice(range(shape.num_layers))
    is_first, is_last = held.layers.start == 0, held.layers.stop == shape.num_layers
    embedding, weights = _table("embedding.word_embeddings.weight", "model.embed_tokens.weight", shape, held.tensor), []
    if is_first:
        weights.append(embedding)
    if is_last:
        weights.append(_uncut("decoder.final_layernorm.weight", "model.norm.weight", (shape.hidden_size,), held))
        if shape.has_value_head:
            weights.append(_uncut("output_layer.weight", "score.weight", (1, shape.hidden_size), held))
        elif shape.untie_embeddings_and_output_weights:
            weights.append(_table("output_layer.weight", "lm_head.weight", shape, held.tensor))
        elif not is_first:
            weights.append(replace(embedding, name="output_layer.weight", is_copy=True))
    for layer in held.layers:
        own = [*_attention(shape, held), *(_experts(shape, held) if shape.num_experts else _mlp(shape, held))]
        weights += [_in_layer(weight, layer, shape, held) for weight in own]
    return weights


def hf_shapes(shape: ModelShape) -> dict[str, Size]:
    """Of every tensor of the whole model."""
    blocks = (block for weight in model_weights(shape) for block in weight.blocks)
    return {part.name: part.whole_shape for block in blocks for part in block.parts}


def _attention(shape: ModelShape, held: ModelSlice) -> Iterator[Weight]:
    hidden, cut = shape.hidden_size, held.tensor
    norm = _uncut("input_layernorm.weight", "input_layernorm.weight", (hidden,), held)
    # Checkpoints name such a norm as Transformer Engine does, which fuses it with the product after it.
    yield replace(norm, key="self_attention.linear_qkv.layer_norm_weight")
    widths = {"q": shape.query_width, "k": shape.kv_width, "v": shape.kv_width}
    for kind, columns in [("weight", (hidden,)), *[("bias", ())] * shape.add_qkv_bias]:
        parts = [_part(f"self_attn.{name}_proj.{kind}", (rows, *columns), cut, 0) for name, rows in widths.items()]
        box = _part(f"self_attention.linear_qkv.{kind}", (sum(widths.values()), *columns), cut, 0)
        yield _weight(box, Block(box.shape, box.offset, tuple(parts), shape.num_query_groups // cut.count))
    yield _by_columns("self_attention.linear_proj.weight", "self_attn.o_proj.weight", (hidden, shape.query_width), cut)
    for side in "qk" * shape.qk_layernorm:
        names = f"self_attention.{side}_layernorm.weight", f"self_attn.{side}_norm.weight"
        yield _uncut(*names, (shape.kv_channels,), held)


def _mlp(shape: ModelShape, held: ModelSlice) -> Iterator[Weight]:
    yield replace(_mlp_norm(shape, held), key="mlp.linear_fc1.layer_norm_weight")
    yield from _gated_pair("mlp", shape.hidden_size, shape.ffn_hidden_size, held.tensor)


def _experts(shape: ModelShape, held: ModelSlice) -> Iterator[Weight]:
    yield _mlp_norm(shape, held)
    yield _uncut("mlp.router.weight", "mlp.gate.weight", (shape.num_experts, shape.hidden_size), held)
    own = held.experts.of(shape.num_experts)
    sizes = shape.hidden_size, shape.moe_ffn_hidden_size, held.expert_tensor
    for each in zip(*(_gated_pair(f"mlp.experts.{expert}", *sizes) for expert in own), strict=True):
        blocks = tuple(
            replace(block, stored_offset=(expert, *block.stored_offset))
            for expert, weight in zip(own, each, strict=True)
            for block in weight.blocks
        )
        name, stored_shape = each[0].name.removeprefix("mlp."), (shape.num_experts, *each[0].stored_shape)
        names = f"mlp.experts.{name}", f"mlp.experts.experts.{name}"
        yield Weight(names[0], (len(own), *each[0].shape), names[1], stored_shape, blocks, is_expert=True)


def _mlp_norm(shape: ModelShape, held: ModelSlice) -> Weight:
    return _uncut("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", (shape.hidden_size,), held)


def _gated_pair(hf_module: str, hidden: int, inner: int, cut: Cut) -> tuple[Weight, Weight]:
    gate, up = (_part(f"{hf_module}.{name}_proj.weight", (inner, hidden), cut, 0) for name in ("gate", "up"))
    blocks = Block(gate.shape, gate.offset, (gate,)), Block(up.shape, (inner + up.offset[0], 0), (up,))
    first = _weight(_part("mlp.linear_fc1.weight", (2 * inner, hidden), cut, 0), *blocks)
    return first, _by_columns("mlp.linear_fc2.weight", f"{hf_module}.down_proj.weight", (hidden, inner), cut)


def _table(name: str, hf_name: str, shape: ModelShape, cut: Cut) -> Weight:
    box = _part(name, (shape.padded_vocab_size(cut.count), shape.hidden_size), cut, 0)
    rows = len(range(shape.vocab_size)[box.slices[0]])
    part = Part(hf_name, (shape.vocab_size, shape.hidden_size), box.offset, (rows, shape.hidden_size))
    return _weight(box, Block(box.shape, box.offset, (part,)))


def _uncut(name: str, hf_name: str, size: Size, held: ModelSlice) -> Weight:
    return replace(_by_columns(name, hf_name, size, Cut()), is_copy=held.tensor.index > 0)


def _by_columns(name: str, hf_name: str, size: Size, cut: Cut) -> Weight:
    part = _part(hf_name, size, cut, len(size) - 1)
    return _weight(replace(part, name=name), Block(part.shape, part.offset, (part,)))


def _weight(box: Part, *blocks: Block) -> Weight:
    return Weight(box.name, box.shape, box.name, box.whole_shape, blocks)


def _part(name: str, size: Size, cut: Cut, axis: int) -> Part:
    own = [cut.of(length) if index == axis else range(length) for index, length in enumerate(size)]
    return Part(name, size, tuple(run.start for run in own), tuple(map(len, own)))


def _in_layer(weight: Weight, layer: int, shape: ModelShape, held: ModelSlice) -> Weight:
    def moved(block: Block) -> Block:
        parts = tuple(replace(part, name=f"model.layers.{layer}.{part.name}") for part in block.parts)
        return replace(block, stored_offset=(layer, *block.stored_offset), parts=parts)

    return replace(
        weight,
        name=f"decoder.layers.{layer - held.layers.start}.{weight.name}",
        key=f"decoder.layers.{weight.key}",
        stored_shape=(shape.num_layers, *weight.stored_shape),
        blocks=tuple(map(moved, weight.blocks)),
        layer=layer,
    )
