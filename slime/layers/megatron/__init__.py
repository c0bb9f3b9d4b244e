"""The modules that the blocks build for the trainer, on the parallel layers of Megatron Core."""
