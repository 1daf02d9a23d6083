"""What a function that launches Triton kernels computes, as plain PyTorch."""
