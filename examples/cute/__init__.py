"""An op in the CuTe DSL, fused and exported. Run: python -m examples.cute"""
