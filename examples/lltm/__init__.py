"""A recurrent cell whose gates are a C++ and CUDA op. Run: python -m examples.lltm"""
