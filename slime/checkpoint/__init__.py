"""Checkpoints: Hugging Face folders, Megatron's torch_dist format and Eagle3 drafts, and conversions between them."""
