import numpy as np
import pytest
import torch

from serve.workers.transfer import upload, upload_in_one_copy

CPU = torch.device("cpu")


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "send",
    [
        lambda arrays, into: upload(CPU, *arrays, into=into),
        lambda arrays, into: upload_in_one_copy(CPU, arrays, into),
    ],
    ids=["as on a CPU", "as on a GPU"],
)
def test_arrays_arrive_as_contiguous_copies_of_32_bits(send, fixed):
    arrays = [np.arange(5), np.zeros(0, int), np.arange(6.0).reshape(2, 3).T, np.int32([7, 8])]
    expected = [array.tolist() for array in arrays]
    into = torch.zeros(20, dtype=torch.int32) if fixed else None
    tensors = send(arrays, into)
    for array in arrays:
        array += 1
    assert [tensor.tolist() for tensor in tensors] == expected
    assert [tensor.dtype for tensor in tensors] == [torch.int32] * 2 + [torch.float32, torch.int32]
    assert all(tensor.is_contiguous() for tensor in tensors)
    if fixed:
        assert tensors[3].data_ptr() == into[16:].data_ptr()
