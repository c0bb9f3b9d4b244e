from slime.layers.megatron.attention import AttentionMetadata as RowLayout
from slime.layers.megatron.attention import CoreAttention as PackedAttention

__all__ = ["PackedAttention", "RowLayout"]
