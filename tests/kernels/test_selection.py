import sys

import pytest
import torch

from serve.config import Config
from serve.errors import StartupError
from serve.kernels.selection import choose_device, select_kernels


@pytest.fixture
def gpu(monkeypatch):
    """Returns a function that says whether PyTorch is to find one."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return lambda present: monkeypatch.setattr(torch.cuda, "is_available", lambda: present)


@pytest.mark.parametrize(
    ("present", "options", "device"),
    [
        (True, {}, "cuda"),
        (True, {"kernels": "triton"}, "cuda"),
        (True, {"kernels": "reference"}, "cpu"),
        (True, {"device": "cpu", "kernels": "triton"}, "cpu"),
        (False, {}, "cpu"),
    ],
    ids=str,
)
def test_the_gpu_is_used_unless_an_option_rules_it_out(gpu, present, options, device):
    gpu(present)
    assert choose_device(Config("", **options)) == device


@pytest.mark.parametrize(
    ("present", "options", "cause"),
    [
        (False, {"device": "cuda"}, "finds no GPU"),
        (True, {"device": "cuda", "kernels": "cpu"}, "cpu kernels cannot run on device cuda"),
        (True, {"device": "cpu", "kernels": "triton"}, "pip install triton"),
    ],
    ids=str,
)
def test_an_impossible_choice_is_refused_with_its_cause(gpu, monkeypatch, present, options, cause):
    gpu(present)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(StartupError, match=cause):
        select_kernels(Config("", **options), 1)


def test_triton_on_the_cpu_needs_its_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(StartupError, match="TRITON_INTERPRET=1"):
        select_kernels(Config("", device="cpu", kernels="triton"), 1)
