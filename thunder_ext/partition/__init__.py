"""Which lines share a region, and which tensors cross from the forward to the backward."""
