"""Which folders load, and what is said about those that do not."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from serve import LLM, SamplingParams
from serve.checkpoints.reader import Checkpoint
from serve.checkpoints.weight_files import WeightFiles
from serve.errors import StartupError
from tests.checkpoints import answer, random_prompt, save_model

PARAMS = SamplingParams(seed=0, logprobs=1)
NORM = "model.layers.1.input_layernorm.weight"


def generate(llm):
    return answer(llm.generate(random_prompt(20), PARAMS, use_tqdm=False)[0])


def refusal(folder, **options):
    with pytest.raises(StartupError) as caught:
        LLM(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rewrite_weights(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "olmoe", "architectures": None, "clip_qkv": 8.0}, "clip_qkv"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 100}, "gate_proj.weight has shape [107, 72]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "no use for, such as model.layers.1."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_would_be_misread_is_refused_by_name(edited, fields, named):
    assert named in refusal(edited(**fields))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantized_tensors_are_refused_even_if_the_config_is_silent(edited, dtype):
    folder = rewrite_weights(edited(), lambda t: t.update({NORM: t[NORM].to(dtype)}))
    assert f"{NORM} is {dtype}" in refusal(folder)


@pytest.mark.parametrize("kept", [0, 5, 200, -100])
def test_a_truncated_checkpoint_is_named(edited, kept):
    file = edited() / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    assert "model.safetensors is truncated" in refusal(file.parent)


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "not readable JSON"),
        ("model.safetensors", None, "no weights"),
        ("tokenizer.json", "{", "tokenizer"),
    ],
)
def test_a_missing_or_damaged_file_is_named(edited, file, content, said):
    path = edited() / file
    path.unlink() if content is None else path.write_text(content)
    assert said in refusal(path.parent)


def test_a_missing_shard_is_named(tmp_path):
    save_model(tmp_path, save={"max_shard_size": "100KB"})
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(tmp_path)


def test_a_mistyped_folder_is_named(tmp_path):
    assert "neither a folder nor a valid hub id" in refusal(tmp_path / "absent")


def test_a_model_too_large_for_memory_is_refused_with_both_sizes(edited):
    folder = edited(hidden_size=6 * 2**14, intermediate_size=2**22)
    assert "GiB of memory, but" in refusal(folder, load_format="dummy")


def test_a_config_saved_with_a_byte_order_mark_loads(edited, llm):
    path = edited() / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert generate(LLM(path.parent)) == generate(llm)


@pytest.mark.parametrize("layout", ["zip", "legacy", "sharded"])
def test_pytorch_files_load(edited, llm, layout):
    folder = edited()
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(6)
    if layout == "sharded":
        places = {name: f"part-{index % 2}.bin" for index, name in enumerate(tensors)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        for file in set(places.values()):
            torch.save({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    else:
        zipped = layout == "zip"
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    assert generate(LLM(folder)) == generate(llm)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_file_s_tensors_may_share_their_memory(tmp_path, zipped):
    whole, file = torch.randn(7, 9), tmp_path / "pytorch_model.bin"
    views = {"turned": whole.T, "part": whole[2:5, 1::2], "whole": whole}
    tensors = {"odd": torch.randn(1, 3).half(), "empty": torch.ones(0), **views, "last": -whole}
    torch.save(tensors, file, _use_new_zipfile_serialization=zipped)
    source = Checkpoint(WeightFiles.open([file], hold=False), {})
    assert all(source.read(name, *each.shape).equal(each) for name, each in tensors.items())
    assert source.matrix("part", 3, 4).read(slice(1, 3)).equal(whole[3:5, 1::2])


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_a_pytorch_file_never_runs(edited, tmp_path):
    folder = edited()
    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesFolder(tmp_path / "ran")}, folder / "pytorch_model.bin")
    assert "more than tensors" in refusal(folder)
    assert not (tmp_path / "ran").exists()


def test_code_shipped_with_a_model_never_runs(edited, llm, tmp_path):
    auto_map = {"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Tokenizer", None]}
    folder = edited(auto_map=auto_map)
    shutil.copy(folder / "config.json", tmp_path / "kept.json")
    edited("tokenizer_config.json", auto_map=auto_map)
    shutil.copy(tmp_path / "kept.json", folder / "config.json")
    (folder / "custom.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'ran')!r})\n")
    assert generate(LLM(folder)) == generate(llm)
    assert not (tmp_path / "ran").exists()


def test_a_tied_model_may_store_its_head_as_well(tmp_path):
    expected = generate(LLM(save_model(tmp_path, tie_word_embeddings=True)))
    rewrite_weights(
        tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    )
    assert generate(LLM(tmp_path)) == expected


def test_dummy_weights_need_only_a_config_and_repeat(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    first, second = (LLM(tmp_path, load_format="dummy") for _ in range(2))
    assert generate(first) == generate(second)
    with pytest.raises(ValueError, match="no tokenizer"):
        first.generate("Hello")
