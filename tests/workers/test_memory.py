"""CPU ranks share their host's memory, so their weights must fit in it together."""

import pytest

from serve.config import Config
from serve.errors import StartupError
from serve.kernels.reference import ReferenceKernels
from serve.models.description import describe_model
from serve.models.mesh import Mesh
from serve.workers.protocol import LoadWeights
from serve.workers.worker import Worker


@pytest.fixture
def set_free(tiny, monkeypatch):
    """Sets the host's free memory, in copies of the tiny model's weights."""
    weight_bytes = 4 * describe_model(Config(str(tiny))).spec.num_weights

    def set_free(copies):
        free = int(copies * weight_bytes)
        monkeypatch.setattr("serve.workers.memory.available_memory", lambda: free)

    return set_free


def start_rank(folder, local_ranks, **layout):
    """Returns a function that loads its weights."""
    config = Config(str(folder), **layout)
    mesh = Mesh(size=config.tensor_parallel_size)
    worker = Worker(config, ReferenceKernels(), mesh, local_ranks)
    return lambda: worker.execute(LoadWeights(describe_model(config), "auto"))


@pytest.mark.parametrize(
    ("layout", "copies"), [({"data_parallel_size": 2}, 2), ({"tensor_parallel_size": 2}, 1)]
)
def test_weights_that_fit_each_rank_but_not_all_of_them_are_refused(tiny, set_free, layout, copies):
    set_free(0.9 * copies)
    with pytest.raises(StartupError, match=r"of the 2 ranks on this machine need .* KiB is free"):
        start_rank(tiny, 2, **layout)()
    assert start_rank(tiny, 1, **layout)().dtype == "float32"  # the other is on another machine


def test_weights_that_another_rank_has_loaded_meanwhile_are_counted_once(tiny, set_free):
    set_free(2.1)
    load = start_rank(tiny, 2, data_parallel_size=2)
    set_free(1.1)
    assert load().dtype == "float32"
    set_free(0.9)
    with pytest.raises(StartupError, match="The weights need"):
        load()
