import pytest

from serve.kernels.cpu import CpuKernels, instruction_sets
from serve.kernels.reference import ReferenceKernels


@pytest.fixture(scope="module", params=["reference", *instruction_sets()])
def kernels(request):
    """Each back end that this machine can run."""
    return ReferenceKernels() if request.param == "reference" else CpuKernels(2, request.param)
