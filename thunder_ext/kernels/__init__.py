"""A definition as kernels: scheduling, compiling, verifying, tuning and launching them."""
