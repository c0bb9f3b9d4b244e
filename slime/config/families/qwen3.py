from slime.config.families import Family

FAMILY = Family("Qwen3ForCausalLM", qk_layernorm=True, default_head_dim=128)
