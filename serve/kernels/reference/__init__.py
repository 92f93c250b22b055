"""The kernels in plain PyTorch: the definition that the other back ends are tested against."""

from serve.kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
