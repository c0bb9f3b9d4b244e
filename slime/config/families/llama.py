from slime.config.families import Family

FAMILY = Family("LlamaForCausalLM")
