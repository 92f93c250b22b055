"""Adapters over HTTP and in batch files: by name, and loaded while serving."""

import json
import shutil
import subprocess

import pytest

from serve import LLM, SamplingParams
from tests.adapters import save_adapter
from tests.server import COMMAND, environment, running_server

PROMPT = list(range(5, 45))
BODY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(tiny, folder / name, seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="module")
def expected(tiny, adapters):
    """Each adapter's logprobs in Python, where they are held against PEFT's."""
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    prompts, requests = [{"prompt_token_ids": PROMPT}] * 3, [None, *adapters.values()]
    with LLM(tiny, enable_lora=True) as llm:
        outputs = [each.outputs[0] for each in llm.generate(prompts, params, lora_request=requests)]
    return {
        name: [entry[token].logprob for token, entry in zip(o.token_ids, o.logprobs, strict=True)]
        for name, o in zip(["base", *adapters], outputs, strict=True)
    }


@pytest.fixture(scope="module")
def server(tiny, adapters):
    flags = "--enable-lora", "--lora-modules", f"a={adapters['a'].lora_path}"
    control = "--enable-rollout-control", "--api-key", "unused", "--served-model-name", "base"
    with running_server(tiny, *flags, *control) as server:
        yield server


def logprobs(reply):
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def complete(server, model):
    return server.post(json=BODY | {"model": model}).json()


def test_the_model_field_chooses_an_adapter_that_is_listed(server, adapters, expected):
    base, adapted = complete(server, "base"), complete(server, "a")
    assert (logprobs(base), logprobs(adapted)) == (expected["base"], expected["a"])
    assert adapted["model"] == "a"
    assert adapted["system_fingerprint"] not in (None, base["system_fingerprint"])
    cards = {card.id: card for card in server.client.models.list()}
    assert list(cards) == ["base", "a"]
    assert (cards["a"].parent, cards["a"].root) == ("base", str(adapters["a"].lora_path))
    assert server.post(json=BODY | {"model": "b"}).status_code == 404


def test_a_name_loaded_again_has_new_weights_and_no_old_kv(server, adapters, expected, tmp_path):
    body = {"lora_name": "moving", "lora_path": str(tmp_path / "moving")}
    for name in "ab":
        shutil.copytree(adapters[name].lora_path, body["lora_path"])
        assert server.post("/v1/load_lora_adapter", json=body).text.startswith("Success")
        shutil.rmtree(body["lora_path"])
        assert logprobs(complete(server, "moving")) == expected[name]
    assert server.post("/v1/unload_lora_adapter", json=body).status_code == 200
    assert server.post("/v1/unload_lora_adapter", json=body).status_code == 404
    assert server.post(json=BODY | {"model": "moving"}).status_code == 404


def test_sglang_s_routes_load_what_lora_path_then_names(server, adapters, expected):
    body = {"lora_name": "step-1", "lora_path": str(adapters["b"].lora_path), "pinned": False}
    loaded = server.post("/load_lora_adapter", json=body).json()
    assert loaded["success"]
    assert loaded["loaded_adapters"]["step-1"] == body["lora_path"]
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    asked = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
    asked["lora_path"] = "step-1"
    scores = server.post("/generate", json=asked).json()["meta_info"]["output_token_logprobs"]
    assert [entry[0] for entry in scores] == expected["b"]
    assert server.post("/unload_lora_adapter", json=body).json()["success"]
    assert server.post("/generate", json=asked).status_code == 400


def test_a_refused_load_changes_nothing(server, tiny, adapters, expected):
    for name, path, message in [
        ("a", tiny, "has no adapter_config.json"),
        ("base", adapters["b"].lora_path, "the model's own name"),
    ]:
        reply = server.post("/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})
        assert (reply.status_code, reply.json()["success"]) == (400, False)
        assert message in reply.json()["error_message"]
        assert logprobs(complete(server, name)) == expected[name]


@pytest.mark.large
def test_serving_an_adapter_finds_its_base_and_has_no_routes_to_load_more(adapters, expected):
    with running_server(adapters["b"].lora_path) as server:
        assert logprobs(complete(server, server.model)) == expected["b"]
        for route in "/load_lora_adapter", "/v1/load_lora_adapter":
            assert server.post(route, json={}).status_code == 404


@pytest.mark.large
def test_a_batch_file_names_its_adapters(tiny, adapters, expected, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps(BODY | {"model": n, "custom_id": n}) + "\n" for n in "ab"))
    as_json = json.dumps({"name": "b", "path": str(adapters["b"].lora_path)})
    flags = "--enable-lora", "--lora-modules", f"a={adapters['a'].lora_path}", as_json
    command = [*COMMAND, "batch", tiny, "-i", source, "-o", target, *flags]
    subprocess.run(command, env=environment(), check=True, timeout=120)
    rows = map(json.loads, target.read_text().splitlines())
    got = {row["custom_id"]: logprobs(row["response"]["body"]) for row in rows}
    assert got == {name: expected[name] for name in "ab"}
