"""A trainer's side of a weight update group, made in the way that AReaL makes it."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

TIMEOUT = timedelta(seconds=120)


class Trainer:
    """Rank 0 of a gloo group on loopback, with one server that has `ranks` in it."""

    def __init__(self, url, ranks=1, name="update_weight_group", **fields):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        self.url, self.name, self._calls = url, name, ThreadPoolExecutor(1)
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        place = {"master_address": host, "master_port": str(port), "backend": "gloo"}
        place |= {"rank_offset": 1, "world_size": 1 + ranks}
        joined = self.call("/init_weights_update_group", **place, **fields)
        store = dist.TCPStore(
            host, port, 1 + ranks, True, TIMEOUT, master_listen_fd=listener.detach()
        )
        store, gloo = dist.PrefixStore(name, store), dist.Backend("gloo")
        self.group, _ = _new_process_group_helper(
            1 + ranks, 0, [], gloo, store, group_name=name, timeout=TIMEOUT
        )
        for table in _world.pg_names, _world.pg_map:  # so that the name can be used again
            del table[self.group]
        torch._C._distributed_c10d._unregister_process_group(name)
        joined.result().raise_for_status()

    def call(self, path, **body):
        """Returns at once, since the server answers only when the trainer has done its part."""
        body["group_name"] = self.name
        return self._calls.submit(httpx.post, self.url + path, json=body, timeout=120)

    def announce(self, tensors, **fields):
        return self.call(
            "/update_weights_from_distributed",
            names=list(tensors),
            dtypes=[str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            shapes=[each.shape for each in tensors.values()],
            **fields,
        )

    def broadcast(self, *tensors):
        for sent in [self.group.broadcast(tensor.detach(), 0) for tensor in tensors]:
            sent.wait()

    def send(self, tensors, **fields):
        """One bucket. Returns the server's response."""
        reply = self.announce(tensors, **fields)
        self.broadcast(*tensors.values())
        return reply.result()

    def send_all(self, named_tensors, per_bucket, **fields):
        listed = list(named_tensors)
        for first in range(0, len(listed), per_bucket):
            self.send(dict(listed[first : first + per_bucket]), **fields).raise_for_status()

    def leave(self):
        return self.call("/destroy_weights_update_group").result()


@torch.inference_mode()
def oracle_routing(oracle, token_ids):
    """[positions, layers, top_k], of a model whose routers take their greatest logits."""
    logits = oracle(torch.tensor([token_ids]), output_router_logits=True).router_logits
    return torch.stack(logits, dim=1).topk(oracle.config.num_experts_per_tok).indices


if __name__ == "__main__":  # joins as "doomed", broadcasts one tensor, and waits to be killed
    trainer = Trainer(sys.argv[1], name="doomed")
    print("joined", flush=True)
    trainer.broadcast(torch.zeros(72))
    print("sent", flush=True)
    sys.stdin.read()
