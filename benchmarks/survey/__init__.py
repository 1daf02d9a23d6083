"""How many of a public project's Triton kernels fuse with nothing registered, and whether they are right."""
