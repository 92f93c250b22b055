import pytest

from serve.kernels.cpu import CpuKernels, instruction_sets
from serve.kernels.reference import ReferenceKernels
from tests.kernels.devices import FromHost, triton_kernels


@pytest.fixture(scope="module", params=["reference", *instruction_sets(), "triton"])
def kernels(request):
    """Each back end that this machine can run."""
    if request.param == "triton":
        return FromHost(triton_kernels(batch_invariant=True))
    return ReferenceKernels() if request.param == "reference" else CpuKernels(2, request.param)
