# These become attributes of `args`.
max_turns: 2
tokens_per_turn: 12
