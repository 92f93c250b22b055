"""The C++ back end. Weights stay as narrow as they arrive, and activations are float32."""

from serve.kernels.cpu.backend import CpuKernels
from serve.kernels.cpu.extension import MissingExtensionError, instruction_sets

__all__ = ["CpuKernels", "MissingExtensionError", "instruction_sets"]
