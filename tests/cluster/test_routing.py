import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from serve.cluster.channel import Channel, Door, dial
from serve.cluster.ledger import Ledger
from serve.cluster.messages import Beat, Lost
from serve.engine.requests import Capacity, Update
from tests.engine.fake_executor import make_request


@pytest.fixture
def ledger():
    ledger = Ledger()
    for replica in range(2):
        ledger.replica_up(replica, Capacity(1000, 16, 8, 64))
    return ledger


def route(ledger, id_, prompt, max_tokens=10):
    ledger.add([make_request(id_, prompt, max_tokens)])
    [replica] = ledger.assign()
    return replica


def test_a_new_prefix_goes_to_the_replica_with_the_fewest_outstanding_tokens(ledger):
    lengths = [500, 100, 100, 400, 100]
    assert [route(ledger, i, [i] * length) for i, length in enumerate(lengths)] == [0, 1, 1, 1, 0]


def test_a_known_prefix_goes_to_its_replica_until_that_is_much_busier(ledger):
    chosen = [route(ledger, i, [7] * 320 + [i]) for i in range(6)]
    assert chosen == [0, 0, 0, 0, 1, 1]


def test_requests_move_to_a_live_replica_with_their_output(ledger):
    assert route(ledger, 0, [1, 2]) == 0
    ledger.record(0, [Update(0, [3, 4], None, 0)])
    assert ledger.replica_down(0, "killed") == []
    assert ledger.assign() == {1: [make_request(0, [1, 2], 10, output=[3, 4])]}


def test_only_a_caller_with_the_secret_gets_in_and_only_known_messages_are_read():
    door = Door("127.0.0.1")
    with ThreadPoolExecutor() as pool, dial(replace(door.address, secret="0" * 32), 1) as stranger:
        admitted = pool.submit(door.admit, range(1, 2))
        assert stranger.recv(1) == b""
        caller = Channel(dial(door.address, 1))
        [callee] = admitted.result()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((door.address.host, door.address.port))
    caller.send(Lost("why"))
    caller.send(Lost("why"))
    assert callee.receive(Beat, Lost) == Lost("why")
    with pytest.raises(KeyError):
        callee.receive(Beat)
