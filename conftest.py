"""Triton reads this setting when it is first imported, which transformers may do at any time."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    # Infinities are part of the kernels' arithmetic, and NumPy remarks on each.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
