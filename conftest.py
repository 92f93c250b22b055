"""Triton reads this setting when it is first imported, which transformers may do at any time."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
