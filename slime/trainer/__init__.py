"""The rank, on Megatron Core."""
