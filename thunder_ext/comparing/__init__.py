"""Telling whether two computations are the same but for rounding."""
