import json
import os
import shutil

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.checkpoints")

from serve import LLM  # noqa: E402
from tests.checkpoints import save_model, save_tokenizer  # noqa: E402


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with a tokenizer."""
    return save_tokenizer(save_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def llm(tiny):
    with LLM(tiny) as llm:
        yield llm


@pytest.fixture
def edited(tiny, tmp_path):
    """Returns a copy of the tiny model with some fields of one JSON file changed."""

    def edit(file="config.json", **fields):
        folder = shutil.copytree(tiny, tmp_path / "edited", dirs_exist_ok=True)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))
        return folder

    return edit
