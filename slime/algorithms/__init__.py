"""Advantages and losses, independent of Megatron."""
