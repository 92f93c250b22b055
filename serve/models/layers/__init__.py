"""The parts that a decoder is made of. One file has a part's spec, loading and forward pass.

Specs are read without torch, so these files import it for annotations only, and get their tensors
from a `Loader`.
"""
