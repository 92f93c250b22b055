import pytest

from serve.kernels.cpu import CpuKernels, MissingExtensionError, instruction_sets
from serve.kernels.reference import ReferenceKernels
from tests.kernels.devices import ON_GPU, FromHost, triton_kernels

try:
    CPU_BUILDS = instruction_sets()
except MissingExtensionError:
    if not ON_GPU:  # `make gpu-check` alone runs without the C++
        raise
    CPU_BUILDS = []


@pytest.fixture(scope="module", params=["reference", *CPU_BUILDS, "triton"])
def kernels(request):
    """Each back end that this machine can run."""
    if request.param == "triton":
        return FromHost(triton_kernels(batch_invariant=True))
    return ReferenceKernels() if request.param == "reference" else CpuKernels(2, request.param)
