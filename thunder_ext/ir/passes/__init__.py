"""The passes over terms. `ir/staging.py` lists them in their order."""
