import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from serve.cluster.channel import Channel, Listener, connect
from serve.cluster.dispatcher import Dispatcher
from serve.cluster.messages import Heartbeat, ReplicaFailure
from serve.engine.requests import Capacity, Update
from tests.engine.fake_executor import make_request


@pytest.fixture
def dispatcher():
    dispatcher = Dispatcher()
    for replica in range(2):
        dispatcher.replica_up(replica, Capacity(1000, 16, 8, 64))
    return dispatcher


def route(dispatcher, id_, prompt, max_tokens=10):
    dispatcher.add([make_request(id_, prompt, max_tokens)])
    [replica] = dispatcher.assign()
    return replica


def test_a_new_prefix_goes_to_the_replica_with_the_fewest_outstanding_tokens(dispatcher):
    lengths = [500, 100, 100, 400, 100]
    chosen = [route(dispatcher, i, [i] * length) for i, length in enumerate(lengths)]
    assert chosen == [0, 1, 1, 1, 0]


def test_a_known_prefix_goes_to_its_replica_until_that_is_much_busier(dispatcher):
    chosen = [route(dispatcher, i, [7] * 320 + [i]) for i in range(6)]
    assert chosen == [0, 0, 0, 0, 1, 1]


def test_requests_move_to_a_live_replica_with_their_output(dispatcher):
    assert route(dispatcher, 0, [1, 2]) == 0
    dispatcher.record(0, [Update(0, [3, 4], None, 0)])
    assert dispatcher.replica_down(0, "killed") == []
    assert dispatcher.assign() == {1: [make_request(0, [1, 2], 10, output=[3, 4])]}


def test_only_a_caller_with_the_secret_gets_in_and_only_known_messages_are_read():
    listener = Listener("127.0.0.1")
    with (
        ThreadPoolExecutor() as pool,
        connect(replace(listener.address, secret="0" * 32), 1) as stranger,
    ):
        accepted = pool.submit(listener.accept, range(1, 2))
        assert stranger.recv(1) == b""
        caller = Channel(connect(listener.address, 1))
        [callee] = accepted.result()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((listener.address.host, listener.address.port))
    caller.send(ReplicaFailure("why"))
    caller.send(ReplicaFailure("why"))
    assert callee.receive(Heartbeat, ReplicaFailure) == ReplicaFailure("why")
    with pytest.raises(KeyError):
        callee.receive(Heartbeat)


def test_a_request_behind_a_long_list_of_another_callers_is_suspected_too():
    dispatcher, capacity = Dispatcher(), Capacity(1000, 16, 8, 64)
    dispatcher.add([make_request(id_, [1], 10, caller=id_ // 20) for id_ in range(21)])
    failed = []
    for _ in range(3):  # two crashes make it a suspect, and the third is its own
        dispatcher.replica_up(0, capacity)
        while 20 not in (sent := [request.id for request in dispatcher.assign()[0]]):
            dispatcher.record(0, [Update(id_, [3] * 10, "length", 0) for id_ in sent])
        failed = dispatcher.replica_down(0, "killed")
        assert failed or dispatcher.num_unassigned == 21
    assert [update.id for update in failed] == [20]
