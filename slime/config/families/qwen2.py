from slime.config.families import Family

FAMILY = Family("Qwen2ForCausalLM", add_qkv_bias=True)
