"""A rank's start-up: claim a device, connect to the other ranks, and then lead or follow."""

import os
from typing import NoReturn

import torch

from serve.cluster.channel import Channel, Listener, connect
from serve.cluster.distributed import join_mesh, open_store
from serve.cluster.group import WorkerGroup, follow
from serve.cluster.leader import Leader
from serve.cluster.messages import Placement, Ready, Rendezvous, Start
from serve.cluster.supervisor_link import SupervisorLink
from serve.config import Config
from serve.core.engine_core import EngineCore
from serve.errors import StartupError
from serve.kernels.protocol import Kernels
from serve.kernels.selection import choose_device, select_kernels
from serve.models.mesh import Mesh
from serve.text.grammar import Grammars
from serve.workers.protocol import Workers
from serve.workers.resources import cpus_for, thread_count
from serve.workers.worker import Worker


def run_rank(start: Start, link: SupervisorLink, shared_memory: int) -> NoReturn:
    config, host = start.config, link.channel.host
    kernels = _claim_device(config, start.placement)
    # At a restart, other replicas already hold their part of the machine's memory.
    local_ranks = 1 if start.footprint else start.placement.local_world_size
    if config.ranks_per_replica == 1:
        _lead(start, link, Worker(config, kernels, Mesh(), local_ranks))

    if start.rank == 0:
        listener, store = Listener(host), open_store(host)
        link.channel.send(Rendezvous(listener.address, store.port))
        others = listener.accept(range(1, config.ranks_per_replica))
    else:
        rendezvous: Rendezvous = link.inbox.get()
        others = [Channel(connect(rendezvous.address, start.rank))]
        store = open_store(rendezvous.address.host, rendezvous.store_port)
    mesh = join_mesh(config, kernels, start.rank, host, store, shared_memory)
    worker = Worker(config, kernels, mesh, local_ranks)
    if start.rank == 0:
        _lead(start, link, WorkerGroup(config, worker, others))
    follow(worker, others[0])


def _claim_device(config: Config, placement: Placement) -> Kernels:
    ranks = placement.local_world_size
    threads = thread_count(ranks=ranks)
    threads = min(threads, placement.max_threads or threads)
    if choose_device(config) == "cuda":
        if placement.gpu >= (count := torch.cuda.device_count()):
            raise StartupError(f"This layout needs {ranks} GPUs on one machine, which has {count}.")
        torch.cuda.set_device(placement.gpu)
    elif ranks > 1 and (cpus := cpus_for(placement.local_rank, ranks)):
        os.sched_setaffinity(0, cpus)  # its memory then comes from the same NUMA node
        threads = min(threads, thread_count())
    torch.set_num_threads(threads)
    return select_kernels(config, threads)


def _lead(start: Start, link: SupervisorLink, workers: Workers) -> NoReturn:
    core = EngineCore(
        start.config,
        start.state,
        workers,
        streaming=start.streaming,
        replica=start.replica,
        footprint=start.footprint,
    )
    link.channel.send(Ready(core.capacity, core.footprint))
    Leader(core, Grammars(start.state.model), link).run()
