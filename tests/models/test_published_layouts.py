"""Checkpoints as their publishers lay them out, where transformers does not save them so."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from serve import LLM
from serve.checkpoints.reader import Checkpoint
from tests.checkpoints import answer, random_prompt, save_model
from tests.models.cases import CASES, GEMMA, GROUPED_EXPERTS
from tests.models.test_families import SAMPLED

GEMMA4 = "gemma4, with experts and keys as values"


def answer_of(folder):
    return answer(LLM(folder).generate(random_prompt(30), SAMPLED, use_tqdm=False)[0])


def rewrite(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")
    return folder


def test_encoders_are_not_read_and_one_line_says_so(tmp_path, monkeypatch, caplog):
    folder, read, names = CASES[GEMMA4].save(tmp_path), Checkpoint._take, set()

    def noting(self, name):
        names.add(name)
        return read(self, name)

    monkeypatch.setattr(Checkpoint, "_take", noting)
    with caplog.at_level(logging.INFO, "serve"):
        LLM(folder)
    stored = load_file(folder / "model.safetensors")
    assert {"vision_tower", "audio_tower"} <= {name.split(".")[1] for name in stored}
    assert len(names) == sum("language_model" in name for name in stored)
    assert caplog.text.count("Only its text model") == 1


def test_an_unused_tensor_of_the_text_model_is_still_refused(tmp_path):
    extra = {"model.language_model.layers.0.mlp.extra.weight": torch.ones(1)}
    with pytest.raises(ValueError, match=r"no use for, such as model\.language_model\.layers\.0"):
        LLM(rewrite(CASES["qwen3_vl"].save(tmp_path), lambda tensors: tensors | extra))


@pytest.mark.parametrize("nesting", ["language_model.model.", "model.language_model."])
def test_the_text_model_may_be_nested_either_way(tmp_path, nesting):
    def nested(tensors):
        text = {name: name.partition("language_model.")[2] for name in tensors}
        assert any(text.values())
        return {
            nesting + text[name].removeprefix("model.") if text[name] else name: tensor
            for name, tensor in tensors.items()
        }

    expected = answer_of(CASES["gemma3"].save(tmp_path))
    assert answer_of(rewrite(tmp_path, nested)) == expected


def test_qwen3_vl_s_experts_may_be_transposed(tmp_path):
    def transposed(tensors):
        stacked = {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
        assert len(stacked) == 4
        return tensors | stacked

    expected = answer_of(CASES["qwen3_vl_moe"].save(tmp_path))
    assert answer_of(rewrite(tmp_path, transposed)) == expected


def test_prediction_layers_are_skipped_but_no_layers_beyond_them(tmp_path):
    def with_layer(number):
        return lambda tensors: tensors | {f"model.layers.{number}.eh_proj.weight": torch.ones(1)}

    expected = answer_of(save_model(tmp_path, "glm4_moe", **GROUPED_EXPERTS))
    assert answer_of(rewrite(tmp_path, with_layer(2))) == expected
    with pytest.raises(ValueError, match=r"no use for, such as model\.layers\.3\."):
        LLM(rewrite(tmp_path, with_layer(3)))


@pytest.mark.parametrize(
    ("family", "config", "wrong"),
    [
        ("glm4_moe", GROUPED_EXPERTS, {"n_group": 5}),
        ("glm4_moe", GROUPED_EXPERTS, {"topk_group": 5}),
        ("glm4_moe", GROUPED_EXPERTS, {"num_experts_per_tok": 7}),
        ("gemma3_text", GEMMA, {"use_bidirectional_attention": True}),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(tmp_path, family, config, wrong):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | config | wrong))
    with pytest.raises(ValueError, match=next(iter(wrong))):
        LLM(tmp_path)
