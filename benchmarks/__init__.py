"""Custom ops in chains with their neighbours, fused and beside their peers: `python -m benchmarks`."""
