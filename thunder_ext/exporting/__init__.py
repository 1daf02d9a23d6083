"""`export`: a model with custom ops as an AOTInductor package that C++ can load."""

from .package import export

__all__ = ["export"]
