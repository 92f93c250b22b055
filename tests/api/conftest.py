import json
import shutil

import pytest

from tests.server import running_server


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory):
    """The tiny model, whose file sets a sampling default, with a pool of 400 tokens."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("served") / "tiny")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, "top_k": 50}))
    with running_server(folder, "--kv-cache-memory-bytes", str(25 * 3072)) as server:
        yield server
        assert "Traceback" not in server.log.read_text()
