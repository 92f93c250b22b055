"""Embeddings, scores and reranking over HTTP and in batch files, against the Python API."""

import base64
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import torch
from fastapi.testclient import TestClient
from openai.types import CreateEmbeddingResponse

from serve import LLM, PoolingParams
from serve.api.app import App, AppOptions
from serve.api.connections import ConnectionLimit
from tests.cli.test_batch import batch, rows, write
from tests.embedders import add_modules, embeddings, save_encoder, scores, text
from tests.processes import workers
from tests.server import running_server, wait_for

TEXTS = [text(n, seed=n) for n in (30, 1, 70, 9)]


@contextmanager
def served(folder):
    """The app, over an `LLM` that steps in the test's own process."""

    async def stream(pending):
        for index, output in enumerate(llm._tracker.run(pending, lambda *_: None)):
            yield index, output

    with LLM(folder) as llm:
        app = App(AppOptions(["m"], [], [], 2**20, 8, False), ConnectionLimit(1000))
        tracker = SimpleNamespace(stream=stream, observers=[])
        parts = {"frontend": llm._frontend, "fingerprint": None, "adapters": None}
        app.add_model(SimpleNamespace(tracker=tracker, **parts))
        app.stop_waiting()
        yield SimpleNamespace(llm=llm, http=TestClient(app, base_url="http://127.0.0.1"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_modules(save_encoder(tmp_path_factory.mktemp("embedder")), "mean")


@pytest.fixture(scope="module")
def embedder(folder):
    with served(folder) as server:
        yield server


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    with served(save_encoder(tmp_path_factory.mktemp("scorer"), scoring=True)) as server:
        yield server


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_openai_s_client_gets_the_python_api_s_bits_from_texts_or_tokens(embedder):
    options = {"api_key": "unused", "max_retries": 0, "http_client": embedder.http}
    create = openai.OpenAI(base_url="http://127.0.0.1/v1", **options).embeddings.create
    outputs = embedder.llm.embed(TEXTS, use_tqdm=False)
    tokens = [output.prompt_token_ids for output in outputs]
    expected = [output.outputs.embedding for output in outputs]
    for given, count in (TEXTS, 4), (tokens, 4), (TEXTS[0], 1), (tokens[0], 1):
        reply = create(model="m", input=given)
        assert [(each.index, each.embedding) for each in reply.data] == [*enumerate(expected)][
            :count
        ]
        assert reply.usage.total_tokens == sum(map(len, tokens[:count]))


def test_floats_and_base64_hold_the_same_dimensions(embedder):
    [expected] = embeddings(embedder.llm, "abc", pooling_params=PoolingParams(dimensions=5))
    floats = post(embedder, "/v1/embeddings", input="abc", dimensions=5)
    assert CreateEmbeddingResponse.model_validate(floats).data[0].embedding == expected.tolist()
    packed = post(embedder, "/v1/embeddings", input="abc", dimensions=5, encoding_format="base64")
    decoded = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
    assert decoded.tolist() == expected.tolist()


@pytest.mark.parametrize("model", ["scorer", "embedder"])
def test_scores_come_in_order_and_a_ranking_best_first(request, model):
    server = request.getfixturevalue(model)
    expected = scores(server.llm, "abc", TEXTS).tolist()
    for first, second in ("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2"):
        listed = post(server, "/score", **{first: "abc", second: TEXTS})["data"]
        assert [(each["index"], each["score"]) for each in listed] == list(enumerate(expected))
    ranked = post(server, "/v1/rerank", query="abc", documents=TEXTS, top_n=3)["results"]
    assert ranked == [
        {"index": index, "relevance_score": expected[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(expected)[::-1][:3].tolist()
    ]


def test_a_score_can_be_had_before_its_sigmoid(scorer):
    [raw] = post(scorer, "/score", text_1="a", text_2="b", use_activation=False)["data"]
    torch.testing.assert_close(torch.tensor([raw["score"]]).sigmoid(), scores(scorer.llm, "a", "b"))


def test_too_long_is_a_400_unless_truncation_is_asked_for(embedder):
    body = {"input": "a " * 200}
    response = embedder.http.post("/v1/embeddings", json=body)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"
    reply = post(embedder, "/v1/embeddings", **body, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 130


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": []}, 400, "empty"),
        ("/v1/embeddings", {"input": ["a"] * 9}, 400, "9 sequences"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, 400, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "other"),
        ("/v1/rerank", {"query": "a", "documents": []}, 400, "0 documents"),
        ("/v1/rerank", {"query": ["a", "b"], "documents": ["a", "b"]}, 400, "one text"),
        ("/score", {"text_1": "a"}, 400, "documents"),
        ("/v1/completions", {"prompt": "a"}, 400, "cannot generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, 400, "cannot"),
    ],
)
def test_a_bad_request_is_refused(embedder, path, body, status, message):
    response = embedder.http.post(path, json=body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@pytest.mark.large
def test_a_request_outlives_a_killed_worker_with_the_same_bits(folder, embedder):
    texts = [text(20 + n % 100, seed=n) for n in range(40)]
    flags = "--api-key", "key", "--enable-rollout-control", "--max-num-seqs", "4"
    with running_server(folder, *flags) as server, ThreadPoolExecutor(1) as thread:
        server.key = "key"
        server.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
        reply = thread.submit(server.client.embeddings.create, model=server.model, input=texts)
        server.wait_for_load(running=0, waiting=len(texts))
        [victim] = workers(server.process.pid)
        victim.send_signal(signal.SIGKILL)
        wait_for(lambda: set(workers(server.process.pid)) - {victim})
        wait_for(lambda: server.post("/continue_generation", json={}).is_success)
        actual = [each.embedding for each in reply.result().data]
        assert server.metric("prompt_tokens_total") == reply.result().usage.prompt_tokens
    assert actual == embeddings(embedder.llm, texts).tolist()


@pytest.mark.large
def test_a_batch_file_is_embedded_and_ranked_on_two_replicas(folder, embedder, tmp_path):
    ranking = {"query": "abc", "documents": TEXTS}
    lines = [
        {"custom_id": 0, "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}},
        {"custom_id": 1, "input": TEXTS[1]},
        {"custom_id": 2, "url": "/v1/rerank", "body": ranking},
        {"custom_id": 3, "url": "/score", "body": {"text_1": "abc", "text_2": TEXTS[0]}},
        {"custom_id": 4, "prompt": "abc"},
    ]
    source, target = write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    assert batch(folder, source, target, "--data-parallel-size", "2").returncode == 0
    bodies = {row["custom_id"]: row["response"]["body"] for row in rows(target)}
    vectors = [each["embedding"] for index in (0, 1) for each in bodies[index]["data"]]
    assert vectors == embeddings(embedder.llm, [*TEXTS, TEXTS[1]]).tolist()
    assert bodies[2]["results"] == post(embedder, "/v1/rerank", **ranking)["results"]
    assert bodies[3]["data"][0]["score"] == scores(embedder.llm, "abc", TEXTS[0]).item()
    assert "cannot generate" in bodies[4]["error"]["message"]
