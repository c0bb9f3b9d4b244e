from slime.config.families import Family

FAMILY = Family("Qwen3MoeForCausalLM", qk_layernorm=True, has_experts=True)
