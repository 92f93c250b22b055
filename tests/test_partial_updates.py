"""An update of some tensors packs only those, and gives what a fresh engine would."""

import os

import pytest
import torch
from safetensors.torch import load_file

from serve import LLM, SamplingParams
from serve.kernels.stored import parts_of
from tests.checkpoints import answer, random_prompt, save_model, shaken_copy
from tests.models.cases import CASES

PARAMS = SamplingParams(seed=2, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=0)
INT8 = {"quantization": "int8", "kv_cache_dtype": "int8"}
LAYER = "model.layers.1"
ATTENTION = [f"{LAYER}.self_attn.{name}_proj.weight" for name in "qkvo"]


def generate(llm):
    [result] = llm.generate(random_prompt(30), PARAMS, use_tqdm=False)
    return answer(result), result.prompt_logprobs


def watch_packing(llm, monkeypatch):
    """The names of the tensors that are packed from now on."""
    kernels, names = llm._backend.engine.executor._kernels, []
    pack = type(kernels).pack_linear

    def spy(self, weight, *options):
        if self is kernels:
            names.extend(part.name for part in parts_of(weight))
        return pack(self, weight, *options)

    monkeypatch.setattr(type(kernels), "pack_linear", spy)
    return names


def with_outlier(tensor):
    """Large enough for equalization to move it into the output's matrix."""
    tensor[3] *= 2**14
    return tensor


@pytest.mark.parametrize("options", [{}, pytest.param(INT8, marks=pytest.mark.large)])
@pytest.mark.parametrize(
    ("name", "change", "packed"),
    [
        ("model.norm.weight", torch.neg, []),
        (f"{LAYER}.mlp.down_proj.weight", torch.neg, [f"{LAYER}.mlp.down_proj.weight"]),
        (f"{LAYER}.mlp.down_proj.bias", torch.neg, [f"{LAYER}.mlp.down_proj.weight"]),
        (f"{LAYER}.self_attn.v_proj.weight", with_outlier, ATTENTION),
    ],
)
def test_only_what_changed_is_packed(tmp_path, monkeypatch, options, name, change, packed):
    start = save_model(tmp_path / "start", mlp_bias=True)
    end = shaken_copy(start, tmp_path / "end", change=lambda n, t: change(t) if n == name else t)
    llm = LLM(start, **options)
    before, names = generate(llm), watch_packing(llm, monkeypatch)
    llm.update_weights_from_tensor({name: load_file(end / "model.safetensors")[name]})
    assert names == packed
    assert before != generate(llm) == generate(LLM(end, **options))


@pytest.mark.large
@pytest.mark.parametrize("case", CASES)
def test_any_family_may_be_updated_a_few_tensors_at_a_time(tmp_path, case):
    start = CASES[case].save(tmp_path / "start")
    end, llm = shaken_copy(start, tmp_path / "end"), LLM(start)
    tensors = list(load_file(end / "model.safetensors").items())
    for first in range(7):
        llm.update_weights_from_tensor(tensors[first::7])
    assert generate(llm) == generate(LLM(end))


def test_a_matrix_that_is_not_finite_is_refused(tiny):
    llm, name = LLM(tiny), f"{LAYER}.mlp.up_proj.weight"
    before, values = generate(llm), torch.ones(107, 72)
    values[-1, -1] = torch.nan
    with pytest.raises(ValueError, match=f"{name} holds NaN"):
        llm.update_weights_from_tensor({name: values})
    assert generate(llm) == before


def test_patches_that_overlap_do_not_pile_up(tiny, tmp_path):
    """Each update leaves one tensor of the one before it in use."""
    end, llm = shaken_copy(tiny, tmp_path / "end"), LLM(tiny)
    tensors = list(load_file(end / "model.safetensors").items())
    for first in range(len(tensors)):
        llm.update_weights_from_tensor(tensors[first:])
    folder = os.path.dirname(llm._rollouts.state.model.weights.patches[0])
    held = sum(entry.stat().st_size for entry in os.scandir(folder))
    assert held < 2 * os.path.getsize(end / "model.safetensors")
    llm.release_memory_occupation()
    llm.resume_memory_occupation()
    assert generate(llm) == generate(LLM(end))
