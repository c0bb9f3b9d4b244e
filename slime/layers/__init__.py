"""The blocks that models are made of.

A block is a frozen description that needs no torch. It gives its weights, FLOPs and memory, and builds its module for
the trainer (`megatron/`) and for the embedded engine (`inference.py`).
"""

from slime.layers.attention import Attention, WideNormAttention
from slime.layers.decoder import DecoderLayer
from slime.layers.embedding import Embedding, LMHead, ValueHead
from slime.layers.gated_delta_net import GatedDeltaNet
from slime.layers.latent_attention import LatentAttention
from slime.layers.mlp import MLP, MoE, SharedExpert, SigmoidRouter
from slime.layers.mtp import MTP, MTPNames
from slime.layers.norm import RMSNorm
from slime.layers.rope import Llama3Scaling, RoPE, YaRN
from slime.layers.vision import VisionTower

__all__ = [
    "MLP",
    "MTP",
    "Attention",
    "DecoderLayer",
    "Embedding",
    "GatedDeltaNet",
    "LMHead",
    "LatentAttention",
    "Llama3Scaling",
    "MTPNames",
    "MoE",
    "RMSNorm",
    "RoPE",
    "SharedExpert",
    "SigmoidRouter",
    "ValueHead",
    "VisionTower",
    "WideNormAttention",
    "YaRN",
]
