"""The experts that an engine chose for each token, which --use-rollout-routing-replay gives to the trainer."""

from argparse import Namespace

import numpy as np

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.hooks import describe


def complete_routing(sample: Sample, args: Namespace) -> None:
    """Check a sample's routed experts, and pad and reshape them to [tokens - 1, layers, top-k]."""
    layers, topk = args.num_layers or 0, args.moe_router_topk or 0
    if sample.rollout_routed_experts is None:
        raise RunError(
            "--use-rollout-routing-replay needs the engine's experts. Send return_routed_experts with each request, "
            f"and give the reply's meta_info to append_response_tokens. They are missing from {describe(sample)}"
        )
    experts = np.asarray(sample.rollout_routed_experts)
    if experts.size != len(experts) * layers * topk:
        raise RunError(
            f"The routed experts have the shape {experts.shape}, and a token needs {layers} x {topk}. "
            f"Each request must hold all of the sample's tokens so far. It is {describe(sample)}"
        )
    experts = experts.reshape(len(experts), layers, topk)
    missing = len(sample.tokens) - 1 - len(experts)
    # No engine has seen a tool's output at the very end. Nothing that is trained on depends on it, so any will do.
    if 0 < missing <= sample.response_length and sample.loss_mask and not any(sample.loss_mask[-missing:]):
        experts = np.concatenate([experts, np.broadcast_to(np.arange(topk, dtype=np.int32), (missing, layers, topk))])
    sample.rollout_routed_experts = experts
