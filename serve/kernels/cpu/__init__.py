"""The C++ back end. Weights keep the checkpoint's precision, and activations are float32."""

from serve.kernels.cpu.backend import CpuKernels
from serve.kernels.cpu.extension import MissingExtensionError, instruction_sets

__all__ = ["CpuKernels", "MissingExtensionError", "instruction_sets"]
