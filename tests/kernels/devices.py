"""The Triton back end on this machine: on its GPU, or else under the interpreter."""

import dataclasses
import functools

import pytest
import torch

from serve.config import Config
from serve.kernels.selection import select_kernels

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter's arithmetic in bfloat16 is wrong.
HALF_TYPES = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]


@functools.cache
def hasten_interpreter():
    """Drop two chores that take most of its time and change no result."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if ON_GPU:
        return
    # It works out overflow checks even though, outside debug mode, it never looks at them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Each call within a kernel patches the language again, as the launch did, and never undoes it.
    interpreter._patch_lang(interpreter.tl.sum.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **options: self.rewrite()(
        *args, **options
    )


def triton_kernels(batch_invariant):
    hasten_interpreter()
    return select_kernels(Config("", kernels="triton", batch_invariant=batch_invariant), 1)


class FromHost:
    """Lets tests that make their tensors on the host call kernels on any device.

    Arguments are copied there and back, since a kernel may write to them. `activations` is the
    type that the kernels are given to work in, whatever the weights' type.
    """

    def __init__(self, kernels, activations=torch.float32):
        self._kernels = kernels
        kernels.activation_dtype = lambda weights: activations

    def __getattr__(self, name):
        member = getattr(self._kernels, name)
        if name.startswith(("pack", "new", "cache", "activation")) or not callable(member):
            return member

        def call(*args, **options):
            copies = []

            def send(tensor):
                copies.append((tensor, tensor.to(DEVICE, copy=True)))
                return copies[-1][1]

            result = member(*(_map_tensors(send, arg) for arg in args), **options)
            for tensor, copy in copies:
                tensor.copy_(copy)
            return _map_tensors(torch.Tensor.cpu, result)

        return call

    def capture(self, forward):
        return forward  # a graph cannot hold the copies; test_cuda.py captures


def _map_tensors(function, value):
    """Looks inside the Protocol's own types, and leaves a back end's alone."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value).__module__ != "serve.kernels.protocol":
        return value
    parts = vars(type(value)).get("_fields") or [field.name for field in dataclasses.fields(value)]
    return type(value)(*(_map_tensors(function, getattr(value, name)) for name in parts))
