"""Options for computing in FP8."""

from typing import Literal

from slime.config.section import Section, option


class PrecisionConfig(Section):
    """FP8"""

    rollout_fp8: bool | None = option(
        None, "Give the engines, and --save-hf, block-wise FP8 weights. Default: if --hf-checkpoint is in FP8."
    )
    fp8_format: Literal["e4m3", "hybrid"] | None = option(
        None, "Run the trainer's linear layers and experts in FP8. Both values select E4M3, for gradients too."
    )
    fp8_forward: bool = option(
        True,
        "Keep the forward pass out of FP8. Log-probs then stay exact, and the gradient is nearer.",
        flag="--no-fp8-forward",
    )
    fp8_recipe: Literal["blockwise", "delayed", "tensorwise", "mxfp8"] = option(
        "blockwise", "How those are scaled. Each value selects blockwise: by 128 x 128 weights and 128 activations."
    )
