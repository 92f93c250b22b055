import pytest

from tests.checkpoints import save_model, save_tokenizer
from tests.server import running_server


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """The tiny model with a context so long that a request can outlast any test."""
    folder = tmp_path_factory.mktemp("roomy")
    return save_tokenizer(save_model(folder, max_position_embeddings=10**6))


@pytest.fixture(scope="session")
def _guarded(roomy):
    flags = """
        --api-key first-key second-key --served-model-name tiny alias --max-num-seqs 2
        --max-num-queued-reqs 6 --allowed-origins ["https://app.example"]
    """
    with running_server(roomy, *flags.split()) as server:
        server.key, server.model = "first-key", "tiny"
        yield server


@pytest.fixture
def server(_guarded):
    """Has keys, runs 2 sequences and holds 6. Each test finds it idle."""
    yield _guarded
    _guarded.wait_for_load(running=0, waiting=0)
    assert "Traceback" not in _guarded.log.read_text()
