"""Whole Hugging Face models, fused and beside their peers: `python -m benchmarks.models`."""
