"""Deadlines and the cap on connections, on a server whose model never loads.

A deadline is shortened only where the test waits for it, so a slow machine changes nothing.
"""

import asyncio
import resource
import select
import socket
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest

from serve.api import connections, middleware
from serve.api.admission import LARGE_BODY_BYTES
from serve.api.app import AppOptions
from serve.api.server import HttpServer
from serve.errors import StartupError

CAP, MAX_REQUESTS, MAX_BYTES = 140, 12, 2**20
PROBE = b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n"


def post(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length


@pytest.fixture
def connect(monkeypatch):
    """Opens a connection and sends some bytes. Requests other than probes stay open."""
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    monkeypatch.setattr(connections, "HEADER_SECONDS", 600)
    monkeypatch.setattr(middleware, "BODY_SECONDS", 600)
    options = AppOptions(["tiny"], [], [], MAX_BYTES, 4096, False)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        HttpServer(listener, options, CAP, drain_seconds=0),
        ExitStack() as clients,
    ):

        def connect(data=b""):
            client = clients.enter_context(socket.create_connection(listener.getsockname(), 30))
            client.sendall(data)
            return client

        yield connect


def reply(client):
    response = HTTPResponse(client)
    response.begin()
    return response.status, response.read().decode()


def readable(client, seconds=0):
    return bool(select.select([client], [], [], seconds)[0])


def closed(client):
    with suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def trickle(client):
    """Sends a byte at a time, until the server has something to say."""
    for _ in range(1000):
        if readable(client, 0.02):
            return
        with suppress(ConnectionError):
            client.send(b"a")
    pytest.fail("the trickle was never cut off")


@pytest.mark.parametrize("sent", [b"", PROBE[:-5]])
def test_a_connection_without_whole_headers_is_closed(connect, monkeypatch, sent):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.1)
    assert closed(connect(sent))


@pytest.mark.parametrize("kept", [False, True])
def test_a_trickle_of_headers_does_not_extend_the_deadline(connect, monkeypatch, kept):
    if kept:
        client = connect(PROBE)
        assert reply(client)[0] == 200
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.2)
    client = client if kept else connect()
    trickle(client)
    assert closed(client)


def test_the_deadline_spares_open_requests_and_kept_connections(connect, monkeypatch):
    kept, refused = connect(PROBE), connect(post(MAX_BYTES + 1) + bytes(MAX_BYTES + 1))
    assert (reply(kept)[0], reply(refused)[0]) == (200, 413)
    refused.sendall(PROBE)
    assert reply(refused)[0] == 200
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.5)
    kept.sendall(PROBE)
    assert reply(kept)[0] == 200
    waiting = connect(post(0))
    assert closed(connect())
    assert not any(map(readable, (kept, refused, waiting)))


def test_a_kept_connection_is_closed_when_idle(monkeypatch, request):
    monkeypatch.setattr("serve.api.server._KEEP_ALIVE_SECONDS", 0.1)
    client = request.getfixturevalue("connect")(PROBE)
    assert reply(client)[0] == 200
    assert closed(client)


@pytest.mark.parametrize("trickles", [False, True])
def test_a_late_body_gets_408(connect, monkeypatch, trickles):
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.2)
    client = connect(post(5000) + b'{"prompt":')
    if trickles:
        trickle(client)
    status, text = reply(client)
    assert (status, "The body is late" in text) == (408, True)
    assert closed(client)


def test_a_body_that_has_mostly_come_gets_more_time(connect, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.5)
    large = connect(post(MAX_BYTES) + bytes(MAX_BYTES - 1))
    assert reply(connect(post(10)))[0] == 408
    assert not readable(large)


def test_the_rest_of_a_refused_body_cannot_trickle_for_ever(connect, monkeypatch):
    client = connect(post(MAX_BYTES + 1))
    assert reply(client)[0] == 413
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.2)
    trickle(client)
    assert closed(client)


@pytest.mark.parametrize("sent", [b"", PROBE[:-5], post(10) + b"half"])
def test_the_longest_silent_connections_make_room_and_open_requests_stay(connect, sent):
    waiting, talking = connect(post(0)), connect()
    idle = []
    for _ in range(CAP + 20):
        idle.append(connect(sent))
        talking.sendall(PROBE)
        assert reply(talking)[0] == 200
    assert reply(connect(PROBE))[0] == 200
    assert [readable(each) for each in idle] == [True] * 23 + [False] * (CAP - 3)
    assert not readable(waiting)


def test_open_requests_leave_room_for_probes_and_for_a_refusal(connect):
    held = [connect(post(0)) for _ in range(MAX_REQUESTS)]
    assert reply(connect(PROBE))[0] == 200
    for _ in range(CAP):
        status, text = reply(connect(post(0)))
        assert (status, f"{MAX_REQUESTS} requests are open" in text) == (429, True)
    assert reply(connect(PROBE))[0] == 200
    assert not any(map(readable, held))


def test_a_probe_does_not_wait_for_a_burst_of_requests_to_start():
    started = []

    async def app(scope, receive, send):
        started.append(scope["path"])

    async def main():
        limited = middleware.LimitOpenRequests(app, 1000, {"/livez"})
        burst = [asyncio.create_task(limited({"path": i}, None, None)) for i in range(100)]
        for _ in range(5):  # the turns that a new connection takes to reach the app
            await asyncio.sleep(0)
        await limited({"path": "/livez"}, None, None)
        await asyncio.gather(*burst)

    asyncio.run(main())
    assert started.index("/livez") <= 20
    assert [path for path in started if path != "/livez"] == list(range(100))


def test_large_bodies_are_refused_while_too_many_are_held(connect, monkeypatch):
    monkeypatch.setattr(middleware, "_LARGEST_BODIES_HELD", 1)
    probe = PROBE[:-2] + b"Content-Length: %d\r\n\r\n"

    def status(size):
        return reply(connect(probe % size + bytes(size)))[0]

    holders = [connect(post(MAX_BYTES) + bytes(LARGE_BODY_BYTES)) for _ in range(4)]
    assert any(status(LARGE_BODY_BYTES + 1) == 429 for _ in range(50))
    assert status(LARGE_BODY_BYTES) == 200
    for holder in holders:
        holder.close()
    assert any(status(MAX_BYTES) == 200 for _ in range(50))


def test_too_few_descriptors_stop_the_start(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    with pytest.raises(StartupError, match=r"may open 256 files.*ulimit -n"):
        connections.claim_descriptors(8192, reserved=100)
