import pytest

from tests.checkpoints import save_model, save_tokenizer

# Nothing divides evenly, and there are enough layers for three stages.
AWKWARD = {"num_hidden_layers": 4, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    extras = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    return save_tokenizer(save_model(tmp_path_factory.mktemp("dense"), **AWKWARD, **extras))


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    experts = {"num_experts": 7, "moe_intermediate_size": 29, "shared_expert_intermediate_size": 53}
    return save_model(tmp_path_factory.mktemp("moe"), "qwen2_moe", **AWKWARD, **experts)
