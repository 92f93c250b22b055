import json
import shutil

import pytest
import transformers

from tests.api.scripted import TEMPLATE, ScriptedServer
from tests.checkpoints import VOCAB_SIZE, save_model
from tests.server import running_server


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory):
    """The tiny model, whose file sets a sampling default, with a pool of 400 tokens."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("served") / "tiny")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, "top_k": 50}))
    pool = "--kv-cache-dtype", "int16", "--kv-cache-memory-bytes", str(25 * 3584)
    with running_server(folder, *pool) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="session")
def tagged(tiny, tmp_path_factory):
    """A tiny model with tokens for thoughts and calls, and more rows than it has tokens."""
    folder = tmp_path_factory.mktemp("tagged")
    save_model(folder, vocab_size=VOCAB_SIZE + 40, max_position_embeddings=4096)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens(["<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def agent_server(tagged):
    """A real server whose model can think and call tools."""
    with running_server(tagged, "--chat-template", TEMPLATE) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="session")
def warm_scripted(tagged):
    server = ScriptedServer(tagged)
    yield server
    server.frontend.close()


@pytest.fixture
def scripted(warm_scripted):
    warm_scripted.says("Fine.")
    if warm_scripted.options:
        warm_scripted.restart()
    return warm_scripted
