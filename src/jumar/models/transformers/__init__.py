"""The general path: any decoder-only model of transformers, as its own modules around our kernels.

Only `origin` may be imported where transformers is not installed.
"""
