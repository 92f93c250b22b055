"""The leader and a follower, over a real connection."""

import socket
import threading
from contextlib import nullcontext, suppress

from serve.cluster.channel import Channel
from serve.cluster.group import follow
from serve.engine.steps import Step, StepResult


class Echo:
    """A worker that evicts what it is given to restore."""

    on_device, on_gpu = nullcontext, False

    def submit(self, step):
        return lambda: StepResult([], {}, [], list(step.restores.values()))


def test_a_follower_takes_the_next_step_while_a_large_result_is_unread():
    ours, theirs = socket.socketpair()
    ours.settimeout(10)
    follower, leader = Channel(ours), Channel(theirs)

    def run():
        with suppress(EOFError):
            follow(Echo(), leader)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    blocks = [bytes([index]) * 2**22 for index in range(3)]  # more than a socket holds
    for block in blocks:
        follower.send(Step(restores={0: block}))
    assert [follower.receive(StepResult, timeout=10).evicted[0] for _ in blocks] == blocks
    follower.close()
    thread.join()
    leader.close()
