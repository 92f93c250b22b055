"""The server's keys, limits and logs."""

import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import openai
import psutil
import pytest

from tests.server import ENDLESS, wait_for

SHORT = {"prompt": [5], "max_tokens": 2}


def send(server, body):
    """Sends a request and reads nothing yet. Its receive buffer is small."""
    url = httpx.URL(server.url)
    connection = HTTPConnection(url.host, url.port)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.settimeout(60)
    connection.sock.connect((url.host, url.port))
    connection.request("POST", "/v1/completions", json.dumps(body), server.headers)
    return connection


def test_every_route_of_the_api_needs_a_key(server):
    paths = httpx.get(f"{server.url}/openapi.json", headers=server.headers).json()["paths"]
    assert "/v1/completions" in paths
    with httpx.Client(base_url=server.url) as client:
        answered = {
            path
            for path in [*paths, "/", "/openapi.json", "/not/yet/written", "/health/", "/metrics/x"]
            for method in ("GET", "POST")
            if client.request(method, path).status_code != 401
        }
    assert answered == {"/", "/health", "/metrics"}


def test_the_rollout_routes_are_absent_unless_asked_for(server):
    assert server.post("/pause_generation").status_code == 404


def test_each_key_works_and_no_other(server):
    assert server.client.with_options(api_key="second-key").models.list().data
    for wrong in ("first", "first-key2", "FIRST-KEY"):
        with pytest.raises(openai.AuthenticationError) as caught:
            server.client.with_options(api_key=wrong).models.list()
        assert caught.value.code == "invalid_api_key"
    for header in (b"first-key", b"Bearer", b"Basic first-key", b"Bearer cl\xe9"):
        assert server.post(json=SHORT, headers={"Authorization": header}).status_code == 401


def test_served_names_replace_the_models_own(server, roomy):
    assert [model.id for model in server.client.models.list()] == ["tiny", "alias"]
    assert server.post(json=SHORT | {"model": "alias"}).json()["model"] == "tiny"
    assert server.post(json=SHORT | {"model": str(roomy)}).status_code == 404


def test_the_version_is_given(server):
    assert re.match(
        r"\d", httpx.get(f"{server.url}/version", headers=server.headers).json()["version"]
    )


def test_only_the_listed_origin_may_call_from_a_browser(server):
    def allowed(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        response = httpx.options(f"{server.url}/v1/completions", headers=headers)
        return response.headers.get("access-control-allow-origin")

    assert allowed("https://app.example") == "https://app.example"
    assert allowed("https://other.example") is None


@pytest.mark.parametrize("declared", [True, False])
def test_health_answers_while_a_27_mb_request_arrives_and_is_refused(server, declared):
    body = json.dumps({"prompt": "word " * 5_400_000}).encode()

    def pieces():
        for start in range(0, len(body), 3_000_000):
            yield body[start : start + 3_000_000]
            assert httpx.get(f"{server.url}/health", timeout=60).status_code == 200

    headers = {"Content-Length": str(len(body))} if declared else {}
    response = server.post(content=pieces(), headers=headers)
    assert response.status_code == 413
    assert "8,388,608" in response.json()["error"]["message"]


def test_health_answers_while_a_long_prompt_is_tokenized(server):
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(server.post, json={"prompt": "qz" * 200_000, "max_tokens": 900_000})
        while not refusal.done():
            assert httpx.get(f"{server.url}/health", timeout=60).status_code == 200
            time.sleep(0.1)
    assert refusal.result().status_code == 400


@pytest.mark.parametrize(("depth", "status"), [(64, 200), (65, 400), (100_000, 400)])
def test_nesting_is_limited_and_brackets_in_strings_do_not_count(server, depth, status):
    prompt = json.dumps('\\"' + "[{" * 50 + "\\")
    nested = "[" * (depth - 1) + "]" * (depth - 1)
    response = server.post(content=f'{{"prompt": {prompt}, "max_tokens": 1, "x": {nested}}}')
    assert response.status_code == status
    assert status == 200 or f"{depth:,} levels" in response.json()["error"]["message"]


def test_a_full_queue_says_when_to_retry_and_takes_requests_again(server):
    rejections = server.metric("admission_rejections_total")
    with server.stream(ENDLESS | {"prompt": [[5], [6]], "n": 3}):
        with pytest.raises(openai.RateLimitError) as caught:
            server.client.completions.create(model="tiny", **SHORT)
        assert caught.value.response.headers["retry-after"] == "1"
        assert server.client.models.list().data
    assert server.metric("admission_rejections_total") == rejections + 1
    wait_for(lambda: server.post(json=SHORT | {"n": 6}).status_code == 200)


@pytest.mark.parametrize(("n", "said"), [(7, "7 sequences"), (10**9, "128"), ("many", "n")])
def test_a_request_that_could_never_be_queued_is_not_told_to_retry(server, n, said):
    response = server.post(json=SHORT | {"n": n})
    assert response.status_code == 400
    assert said in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_hang_up_are_aborted_and_their_blocks_freed(server, stream):
    running = [send(server, ENDLESS | {"stream": stream}) for _ in range(2)]
    server.wait_for_load(running=2, waiting=0)
    queued = send(server, ENDLESS | {"stream": stream})
    server.wait_for_load(running=2, waiting=1)
    assert server.metric("kv_cache_usage_perc") > 0
    queued.close()
    server.wait_for_load(running=2, waiting=0)
    for connection in running:
        connection.close()
    wait_for(lambda: server.metric("kv_cache_usage_perc") == 0)


def test_a_client_that_stops_reading_holds_nobody_up_and_misses_nothing(server):
    body = ENDLESS | {"max_tokens": 600, "logprobs": 20, "seed": 1}
    target = server.metric("generation_tokens_total") + 2 * 600
    with closing(send(server, body | {"stream": True})) as stalled:
        whole = server.post(json=body).json()["choices"][0]
        wait_for(lambda: server.metric("generation_tokens_total") == target)
        *events, _ = stalled.getresponse().read().decode().strip().split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == whole["text"]


def test_a_request_is_logged_by_its_id_without_its_text(server):
    given = server.post(json={"prompt": "a secret"}, headers={"X-Request-Id": "trace-7"})
    refused = server.post(json={"prompt": "a secret", "top_p": "a secret"})
    odd = server.post("/no%0Aforged?secret", headers={"X-Request-Id": "two words"})
    assert given.headers["x-request-id"] == "trace-7"
    for response, path in ((given, "/v1/completions"), (refused, ""), (odd, "/no%0Aforged")):
        line = rf"{path} {response.status_code} in \S+ s, id {response.headers['x-request-id']}\n"
        wait_for(lambda line=line: re.search(line, server.log.read_text()))
    assert not re.search("secret|two words|first-key", server.log.read_text())


TRACE = "4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7"


@pytest.mark.parametrize(
    ("header", "logged"),
    [
        (f"00-{TRACE}-01", f"00-{TRACE}-01"),
        (f"01-{TRACE}-00-a later field", f"01-{TRACE}-00"),
        (f"00-{TRACE}-01-forged", None),
        (f"ff-{TRACE}-01", None),
        (f"00-{TRACE.upper()}-01", None),
        (f"00-{'0' * 32}-{'1' * 16}-01", None),
        (f"00-{'1' * 32}-{'0' * 16}-01", None),
    ],
)
def test_only_a_valid_traceparent_is_logged(server, header, logged):
    request_id = server.post("/nowhere", headers={"traceparent": header}).headers["x-request-id"]
    line = wait_for(lambda: re.search(rf"id {request_id}(.*)\n", server.log.read_text()))
    assert line[1] == (f", traceparent {logged}" if logged else "")


def test_an_idle_server_uses_no_cpu(server):
    processes = [psutil.Process(server.process.pid), *server.children]

    def rests():
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(2)
        return sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.015

    wait_for(rests, seconds=30)
