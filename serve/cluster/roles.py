"""A rank takes its place, meets the others, and then leads or follows."""

import os
from typing import NoReturn

import torch

from serve.cluster.channel import Channel, Door, dial
from serve.cluster.group import Group, follow
from serve.cluster.leader import Leader
from serve.cluster.lifeline import Lifeline
from serve.cluster.links import join_mesh, open_store
from serve.cluster.messages import Meet, Place, Ready, Start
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


def play(start: Start, lifeline: Lifeline, shared_memory: int) -> NoReturn:
    config, host = start.config, lifeline.supervisor.host
    kernels = _take_place(config, start.place)
    if config.ranks_per_replica == 1:
        _lead(start, lifeline, Worker(config, kernels, Mesh(), start.place.neighbours))

    if start.rank == 0:
        door, store = Door(host), open_store(host)
        lifeline.supervisor.send(Meet(door.address, store.port))
        others = door.admit(range(1, config.ranks_per_replica))
    else:
        meet: Meet = lifeline.inbox.get()
        others = [Channel(dial(meet.address, start.rank))]
        store = open_store(meet.address.host, meet.store_port)
    mesh = join_mesh(config, kernels, start.rank, host, store, shared_memory)
    worker = Worker(config, kernels, mesh, start.place.neighbours)
    if start.rank == 0:
        _lead(start, lifeline, Group(config, worker, others))
    follow(worker, others[0])


def _take_place(config: Config, place: Place) -> Kernels:
    threads = thread_count(ranks=place.neighbours)
    threads = min(threads, place.max_threads or threads)
    if choose_device(config) == "cuda":
        if place.gpu >= (count := torch.cuda.device_count()):
            raise StartupError(
                f"This layout needs {place.neighbours} GPUs on one machine, which has {count}."
            )
        torch.cuda.set_device(place.gpu)
    elif place.neighbours > 1 and (cpus := cpus_for(place.index, place.neighbours)):
        os.sched_setaffinity(0, cpus)  # its memory then comes from the same NUMA node
        threads = min(threads, thread_count())
    torch.set_num_threads(threads)
    return select_kernels(config, threads)


def _lead(start: Start, lifeline: Lifeline, workers: Workers) -> NoReturn:
    core = EngineCore(
        start.config,
        start.state,
        workers,
        streaming=start.streaming,
        replica=start.replica,
        footprint=start.footprint,
    )
    lifeline.supervisor.send(Ready(core.capacity, core.footprint))
    Leader(core, Grammars(start.state.model), lifeline).run()
