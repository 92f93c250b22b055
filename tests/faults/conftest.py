import gc
import importlib
import tempfile

import pytest

from serve import LLM
from serve.cluster import launcher, supervisor
from tests.faults.forked_ranks import ForkedRanks
from tests.faults.injection import Injector


@pytest.fixture(scope="package")
def injector(tiny, tmp_path_factory):
    LLM(tiny).close()
    importlib.import_module("serve.api.batch.runner")
    gc.freeze()  # so that a collection after each run has little to look at
    yield Injector(tmp_path_factory.mktemp("injector"))
    gc.unfreeze()


@pytest.fixture
def ranks(injector, tmp_path_factory, monkeypatch):
    """Installs the injector here and in every worker, and gives the workers' processes."""
    ranks = ForkedRanks(injector)
    monkeypatch.setattr(launcher, "subprocess", ranks)
    monkeypatch.setattr(supervisor, "_BACKOFF", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("tmp")))
    injector.install(monkeypatch.setattr)
    return ranks
