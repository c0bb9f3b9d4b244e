megatron:
  - name: default
    role: critic
    overrides:
      lr: 1e-4
