"""LoRA adapters against PEFT, and the same answer whatever other adapters there are."""

import asyncio
import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from serve import LLM, AsyncLLM, LoRARequest, SamplingParams
from serve.checkpoints.adapters import open_adapter
from serve.config import Config
from serve.errors import RequestError, StartupError
from tests.adapters import PROJECTIONS, VOCABULARY, adapted_oracle, save_adapter
from tests.checkpoints import (
    answer,
    assert_matches_oracle,
    load_oracle,
    random_prompt,
    save_model,
    shaken_copy,
)
from tests.engine.test_simulation import MORE, RealSimulation, simulate
from tests.kernels.devices import DEVICE, hasten_interpreter
from tests.models.cases import CASES
from tests.models.gguf_writer import convert, write_gguf
from tests.models.test_gguf import quantized  # noqa: F401
from tests.processes import workers
from tests.streams import last

EXACT = {"enable_lora": True, "kv_cache_dtype": "float32", "max_num_batched_tokens": 24}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3, prompt_logprobs=3)
SAMPLED = SamplingParams(seed=7, max_tokens=6, ignore_eos=True, logprobs=2)
PROMPT = random_prompt(37)
SETTINGS = {
    "every_module": {"target_modules": PROJECTIONS + VOCABULARY},
    "some_modules": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "r": 16},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"k_proj": 1, r"layers\.0\..*down_proj": 7},
        "alpha_pattern": {"^model.layers.1.self_attn.q_proj": 11, "q_proj": 0.5},
    },
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [
        save_adapter(tiny, folder / name, seed, **settings)
        for seed, (name, settings) in enumerate(SETTINGS.items())
    ]


@pytest.fixture(scope="module")
def adapted(tiny):
    """It has places for fewer adapters than there are."""
    with LLM(tiny, enable_lora=True, max_loras=2) as llm:
        yield llm


def generate(llm, requests, params=SAMPLED):
    return llm.generate([PROMPT] * len(requests), params, use_tqdm=False, lora_request=requests)


def check_against_peft(base, requests, served=None, **options):
    """All in one batch, with the base model among them."""
    with LLM(served or base, **EXACT | options) as llm:
        plain, *results = generate(llm, [None, *requests], GREEDY)
        unscored = generate(llm, [None, *requests], replace(GREEDY, prompt_logprobs=None))
    assert list(map(answer, unscored)) == list(map(answer, [plain, *results]))
    for request, result in zip(requests, results, strict=True):
        assert_matches_oracle(adapted_oracle(base, request), result)
        assert answer(result) != answer(plain)


@pytest.mark.parametrize(
    "kernels", ["cpu", "reference", pytest.param("triton", marks=pytest.mark.large)]
)
def test_adapters_in_one_batch_each_match_peft(tiny, adapters, kernels):
    options = {"device": DEVICE, "batch_invariant": True} if kernels == "triton" else {}
    if options:
        hasten_interpreter()
    check_against_peft(tiny, adapters, kernels=kernels, enable_prefix_caching=False, **options)


def adaptable_modules(folder):
    """All that transformers runs as plain linear layers, but for a few that are refused."""
    model = load_oracle(folder)
    refused = "kv_b_proj", "vision", "visual", "audio", "projector", "router"
    return [
        name
        for name, module in model.named_modules()
        if (type(module) is torch.nn.Linear or name.endswith((".embed_tokens", ".embeddings")))
        and not any(word in name for word in refused)
        and not name.endswith(("mamba.out_proj", "mixer.out_proj"))  # which PEFT refuses
    ]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("phi3", "qwen3_5") else pytest.mark.large)
        for name in CASES
    ],
)
def test_every_family_matches_peft(tmp_path, name):
    base = CASES[name].save(tmp_path / "base")
    modules = adaptable_modules(base)
    check_against_peft(base, [save_adapter(base, tmp_path / "a", 0, 0.05, target_modules=modules)])


def test_an_adapter_is_rescaled_with_the_outliers_of_its_base(tiny, tmp_path):
    def lopsided(name, tensor):
        for part, factor in ("v_proj", 256), ("k_proj", 128), ("q_proj", 1 / 128):
            if part in name:
                tensor[::6] *= factor
        if "o_proj" in name:
            tensor[:, ::6] /= 256
        return tensor

    base = shaken_copy(tiny, tmp_path / "base", change=lopsided)
    check_against_peft(base, [save_adapter(base, tmp_path / "a", size=0.002)])


@pytest.mark.large
def test_an_adapter_for_a_multimodal_model_may_have_its_encoders_layers_too(tmp_path):
    base = CASES["gemma3"].save(tmp_path / "base")
    request = save_adapter(base, tmp_path / "a", target_modules=["q_proj"])
    assert any("vision" in name for name in load_file(tmp_path / "a/adapter_model.safetensors"))
    check_against_peft(base, [request])


def test_a_multimodal_model_s_adapter_fits_its_text_model_alone(adapted, adapters, tmp_path):
    """Which is all that a GGUF file has."""
    folder = shutil.copytree(adapters[1].lora_path, tmp_path / "nested")
    tensors = load_file(file := folder / "adapter_model.safetensors")
    nested = {name.replace(".layers.", ".language_model.layers."): t for name, t in tensors.items()}
    nested["base_model.model.model.vision_tower.fc.lora_A.weight"] = torch.ones(4, 8)
    save_file(nested, file)
    plain, renamed = generate(adapted, [adapters[1], LoRARequest("nested", 9, folder)])
    assert answer(renamed) == answer(plain)


def test_an_update_that_the_model_s_own_adapter_contradicts_is_refused(tiny, adapters, tmp_path):
    with LLM(adapters[0].lora_path) as llm:
        before = answer(*llm.generate(PROMPT, SAMPLED))
        with pytest.raises(RequestError, match="of its own"):
            llm.update_weights_from_disk(shaken_copy(tiny, tmp_path))
        assert answer(*llm.generate(PROMPT, SAMPLED)) == before


def test_an_adapter_fits_a_gguf_of_its_base(tiny, adapters, tmp_path):
    write_gguf(tmp_path / "tiny.gguf", "llama", *convert(tiny))
    check_against_peft(tiny, adapters[:1], served=tmp_path / "tiny.gguf")


@pytest.mark.large
def test_an_adapter_over_quantized_weights_matches_peft_on_the_same_values(quantized, tmp_path):  # noqa: F811
    file, folder = quantized
    request = save_adapter(folder, tmp_path, **SETTINGS["every_module"])
    check_against_peft(folder, [request], served=file, kernels="reference", dtype="float32")


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}], ids=str)
def test_the_same_bits_alone_and_among_others_and_the_base_keeps_its_own(tiny, adapters, options):
    requests = [*adapters, None, *adapters[::-1]]
    with LLM(tiny, **options) as llm:
        alone = {None: answer(*generate(llm, [None]))}
    with LLM(tiny, enable_lora=True, enforce_eager=True, max_loras=1, **options) as llm:
        alone |= {each: answer(*generate(llm, [each])) for each in adapters}
    with LLM(tiny, enable_lora=True, max_loras=2, max_num_batched_tokens=19, **options) as llm:
        assert list(map(answer, generate(llm, requests))) == [alone[each] for each in requests]
    assert len(set(map(repr, alone.values()))) == len(alone)


@pytest.mark.large
def test_random_traffic_and_faults_leave_every_request_its_solo_bits(tiny, adapters):
    opened = [open_adapter(Config(str(each.lora_path))) for each in adapters]
    seen = simulate(partial(RealSimulation, folder=tiny, adapters=opened), 24 * MORE)
    assert {"replaced adapters", "preemptions", "accepted drafts", "deaths"} <= set(seen), seen


def test_an_adapter_saved_again_never_meets_the_old_kv(tiny, adapted, adapters, tmp_path):
    folder = shutil.copytree(adapters[0].lora_path, tmp_path / "moving")
    request = LoRARequest("moving", 1, folder)
    generate(adapted, [request])
    assert generate(adapted, [request])[0].num_cached_tokens == 32
    save_adapter(tiny, folder, seed=9)
    [new] = generate(adapted, [request])
    assert new.num_cached_tokens == 0
    with LLM(tiny, enable_lora=True) as fresh:
        assert answer(new) == answer(*generate(fresh, [request]))


def test_adapters_outlive_updates_of_the_weights(tiny, adapters, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    new = shaken_copy(tiny, tmp_path / "new", change=lambda n, t: -t if n == name else t)
    with LLM(tiny, **EXACT) as llm:
        generate(llm, adapters)
        llm.update_weights_from_tensor({name: load_file(new / "model.safetensors")[name]})
        [result] = generate(llm, adapters[:1], GREEDY)
    assert_matches_oracle(adapted_oracle(new, adapters[0]), result)


def test_an_adapter_given_as_the_model_finds_its_base_and_keeps_its_template(tiny, tmp_path):
    request = save_adapter(tiny, tmp_path / "a", r=20)
    (tmp_path / "a/chat_template.jinja").write_text("Its own: {{ messages[0].content }}")
    with LLM(request.lora_path, kv_cache_dtype="float32") as llm:
        [result] = llm.chat([{"role": "user", "content": "Hi"}], GREEDY)
    assert result.prompt == "Its own: Hi"
    assert_matches_oracle(adapted_oracle(tiny, request), result)


def test_an_adapter_beside_the_weights_is_applied_as_in_transformers(adapters, edited):
    folder = shutil.copytree(adapters[2].lora_path, edited(), dirs_exist_ok=True)
    with LLM(folder, kv_cache_dtype="float32") as llm:
        assert_matches_oracle(load_oracle(folder), *llm.generate(PROMPT, GREEDY))


def test_pytorch_s_format_gives_the_same(adapted, adapters, tmp_path):
    folder = shutil.copytree(adapters[2].lora_path, tmp_path / "a")
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    ours, theirs = generate(adapted, [LoRARequest("a", 1, folder), adapters[2]])
    assert answer(ours) == answer(theirs)


Q, WHOLE = "model.layers.0.self_attn.q_proj", "model.embed_tokens.base_layer.weight"


def pair(module, rank=4, inputs=72, fill=0.0):
    down, up = torch.full((rank, inputs), fill), torch.ones(72, rank)
    return {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type 'IA3'"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, "bias 'all'"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa_niter_4"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "target_parameters"),
        ({"lora_alpha": "8"}, {}, "alpha that is not valid"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha that is not valid"),
        ({"r": 17}, {}, "rank 17, but max_lora_rank is 16"),
        ({}, pair(Q, rank=40), "rank 40, but its config gives 4"),
        ({}, pair(Q, inputs=70), r"q_proj is for a matrix of shape \[72, 70\]"),
        ({}, pair(Q, fill=torch.nan), "q_proj holds NaN"),
        ({}, pair(Q.replace("0", "2")), "changes model.layers.2.self_attn.q_proj"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(3, 72)}, "lacks a lora_A and a lora_B"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(72)}, "lora_magnitude_vector"),
        ({}, {WHOLE: torch.ones(331, 72)}, "model.embed_tokens of its own"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(
    adapted, adapters, tmp_path, settings, tensors, message
):
    folder = shutil.copytree(adapters[0].lora_path, tmp_path / "bad")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file({name: each.clone() for name, each in load_file(weights).items()} | named, weights)
    with pytest.raises(RequestError, match=message):
        generate(adapted, [LoRARequest("bad", 1, folder)])
    assert generate(adapted, adapters[:1])


def test_other_mistakes_are_explained(tiny, llm, adapted, adapters, tmp_path):
    with pytest.raises(RequestError, match="need enable_lora"):
        generate(llm, adapters)
    with pytest.raises(RequestError, match="has no adapter_config"):
        generate(adapted, [LoRARequest("a", 1, tiny)])
    with pytest.raises(RequestError, match="Expected a LoRARequest"):
        adapted.generate("Hi", lora_request="name")
    with pytest.raises(RequestError, match="1 prompts but 3 LoRARequests"):
        adapted.generate("Hi", lora_request=adapters)
    folder = shutil.copytree(adapters[0].lora_path, tmp_path / "a")
    (folder / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(RequestError, match="truncated or damaged"):
        generate(adapted, [LoRARequest("a", 1, folder)])
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(StartupError, match="no base_model_name_or_path"):
        LLM(folder)


@pytest.mark.large
@pytest.mark.parametrize(
    "options", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=["tp3", "pp2"]
)
def test_adapters_match_peft_on_several_ranks(tmp_path, options):
    base = save_model(tmp_path / "base", tie_word_embeddings=True, attention_bias=True)
    requests = [save_adapter(base, tmp_path / name, **each) for name, each in SETTINGS.items()]
    check_against_peft(base, requests, max_loras=2, **options)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("phi3", "tensor_parallel_size"),
        ("qwen3_next", "tensor_parallel_size"),
        ("nemotron_h", "pipeline_parallel_size"),
    ],
)
def test_fused_and_recurrent_layers_match_peft_on_two_ranks(tmp_path, name, option):
    base = CASES[name].save(tmp_path / "base")
    request = save_adapter(base, tmp_path / "a", 0, 0.05, target_modules=adaptable_modules(base))
    check_against_peft(base, [request], **{option: 2})


@pytest.mark.large
def test_a_request_outlives_a_crash_and_the_deletion_of_its_adapter(tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters[0].lora_path, tmp_path / "a")
    params = replace(SAMPLED, max_tokens=400)

    async def scenario():
        expected = await last(engine.generate(PROMPT, params, lora_request=adapters[0]))
        stream = engine.generate(PROMPT, params, lora_request=LoRARequest("a", 1, folder))
        await anext(stream)
        await engine.pause_generation("in_place")
        assert engine._service.stats.running
        shutil.rmtree(folder)
        workers()[-1].kill()
        await engine.continue_generation()
        assert answer(await last(stream)) == answer(expected)
        assert engine._service.stats.restarts

    with AsyncLLM(tiny, enable_lora=True, tensor_parallel_size=2) as engine:
        asyncio.run(scenario())
