"""A model with Python and Triton ops, exported and run from C++. Run: python -m examples.ship"""
