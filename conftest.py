"""Settings that libraries read when they are first imported."""

import os

# Tests run side by side, where waiting threads would only take each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    # Infinities are part of the kernels' arithmetic, and NumPy remarks on each.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
