"""Qwen3.5 and Qwen3.6 with experts, beside which every token passes a gated shared one."""

from dataclasses import replace

from slime.models.families import qwen3_5, qwen3_moe, qwen3_next
from slime.models.hf_config import HfConfig
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    text = config.section("text_config")
    text.expect(norm_topk_prob=True)  # transformers normalises in any case
    text.ignore("intermediate_size")
    moe = qwen3_moe.read_moe_with_shared_expert(text)
    return replace(qwen3_5.read_with_vision(config, text, moe), family_flags={"ffn_hidden_size": moe.expert.ffn_size})


FAMILY = replace(
    qwen3_5.FAMILY,
    architecture="Qwen3_5MoeForConditionalGeneration",
    read=read,
    tiny={**qwen3_5.FAMILY.tiny, **qwen3_next.TINY_EXPERTS},
)
