"""The compute kernels of the blocks: plain torch, and Triton or cuDNN on a GPU."""
