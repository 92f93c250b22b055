"""CUDA graphs as the interpreter can have them: a capture's launches, run again without Python.

A replay gives each launch the very tensors and numbers that it had in the capture. So, as on a GPU,
it is wrong if the pass depends on a value that the host read, or on a tensor that was replaced.
"""

from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction


class _Recorder(TorchDispatchMode):
    """Notes PyTorch's operators, such as cuBLAS's products, and the memory that a pass takes."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        call = partial(operator, *args, **kwargs or {})
        result = call()
        assert isinstance(result, torch.Tensor), f"{operator} reads from the device"
        if "empty" in operator.__name__:  # other graphs share the pool, so nothing in it lasts
            self.launches.append(lambda: result.view(torch.uint8).fill_(0xFF))
        elif operator._schema.is_mutable:
            self.launches.append(call)
        elif not operator.is_view:
            self.launches.append(lambda: result.copy_(call()))
        return result


class RecordedGraphs:
    def __init__(self):
        self.replays = 0

    def capture(self, forward):
        recorder, run = _Recorder(), InterpretedFunction.run

        def note(*args, **options):  # a capture runs nothing
            recorder.launches.append(partial(run, *args, **options))

        with mock.patch.object(InterpretedFunction, "run", note), recorder:
            result = forward()

        def replay():
            self.replays += 1
            for launch in recorder.launches:
                launch()
            return result

        return replay
