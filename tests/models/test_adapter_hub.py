"""Adapters by their hub id, against a hub of our own on the loopback interface."""

import pytest

from serve.config import Config
from serve.models.description import describe_model
from tests.adapters import save_adapter
from tests.models.test_gguf_hub import REPO, hub  # noqa: F401


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder = save_adapter(tiny, tmp_path_factory.mktemp("adapter")).lora_path
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_adapter_on_the_hub_finds_its_base(hub, tiny):  # noqa: F811
    model = describe_model(Config(REPO))
    assert (model.folder, model.adapter.source) == (str(tiny), REPO)
    assert hub.downloads == ["adapter_config.json", "adapter_model.safetensors"]


def test_an_adapter_beside_the_weights_on_the_hub_is_fetched_too(hub, tiny):  # noqa: F811
    hub.files |= {path.name: path.read_bytes() for path in tiny.iterdir()}
    model = describe_model(Config(REPO))
    assert model.adapter
    assert model.folder != str(tiny)


def test_an_adapter_with_only_its_base_s_config_beside_it_finds_that_base(hub, tiny):  # noqa: F811
    hub.files["config.json"] = (tiny / "config.json").read_bytes()
    assert describe_model(Config(REPO)).folder == str(tiny)
