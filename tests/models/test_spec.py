"""A spec is plain data: it is sent between processes, and set layer by layer."""

import re
import socket
from dataclasses import replace

import pytest
import torch

from serve.cluster.channel import Channel
from serve.models.config_reader import SYNONYMS
from serve.models.families import FAMILIES, read_spec
from serve.models.spec import CacheNeed, ModelSpec
from tests.checkpoints import model_class, tiny_config
from tests.embedders import ENCODERS
from tests.models.cases import CASES


def config_and_spec(folder, case):
    config = tiny_config(CASES[case].family, **CASES[case].config)
    config.save_pretrained(folder)
    return config, read_spec(folder)


def test_every_family_is_compared_with_transformers():
    compared = {case.family for case in CASES.values()} | {e.replace("-", "_") for e in ENCODERS}
    assert compared == set(FAMILIES) - set(SYNONYMS)


@pytest.mark.parametrize("case", CASES)
def test_a_spec_crosses_a_channel_unchanged(tmp_path, case):
    _, spec = config_and_spec(tmp_path, case)
    sender, receiver = map(Channel, socket.socketpair())
    sender.send(spec)
    assert receiver.receive(ModelSpec) == spec
    sender.close()
    receiver.close()


@pytest.mark.parametrize("case", CASES)
def test_weights_are_counted_as_transformers_holds_them(tmp_path, case):
    config, spec = config_and_spec(tmp_path, case)
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    uncounted = re.compile(
        r"(\.gate|expert_gate|router(\.layer|\.proj)?)\.weight|bias|conv1d|conv\.conv|visual|vision|audio|projector"
    )
    matrices = [p for n, p in model.named_parameters() if p.ndim > 1 and not uncounted.search(n)]
    assert spec.num_weights == sum(matrix.numel() for matrix in matrices)


def test_each_layer_states_its_own_cache_need(tmp_path):
    _, spec = config_and_spec(tmp_path, "qwen2")
    full, windowed = spec.layers
    wider = replace(full, mixer=replace(full.mixer, heads=6, kv_heads=3, head_size=32))
    spec = replace(spec, layers=(wider, windowed))
    assert spec.cache_needs() == [CacheNeed(3, 32, None, 0), CacheNeed(1, 16, 19, 0)]
    assert [need.kv_heads for need in spec.cache_needs(rank=1, ranks=2)] == [2, 1]
    assert spec.windowed(40, 4).cache_needs() == [CacheNeed(3, 32, 40, 4), CacheNeed(1, 16, 19, 4)]
