"""The Triton back end, for NVIDIA GPUs and for Triton's interpreter on a CPU.

A kernel is compiled once for each set of its constants, so those are the model's sizes and never a
step's. Launchers look at shapes and never at values, so a step can be captured and never waits.
"""

from serve.kernels.triton.backend import TritonKernels
from serve.kernels.triton.tiles import INTERPRETER, Tiling, gpu_tiling

__all__ = ["INTERPRETER", "Tiling", "TritonKernels", "gpu_tiling"]
