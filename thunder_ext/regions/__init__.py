"""A definition as a kernel: building it, writing in place, and falling back when nvFuser fails."""
