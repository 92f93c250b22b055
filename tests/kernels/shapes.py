"""The configs of two real models, to run with dummy weights."""

import json

_BOTH = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
SHAPES = {
    "Qwen3-0.6B": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "vocab_size": 151_936,
        "tie_word_embeddings": True,
        **_BOTH,
    },
    "Llama-3.1-8B": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 128_256,
        "tie_word_embeddings": False,
        **_BOTH,
    },
}
QWEN3_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


def save_config(folder, name, **changes):
    config = SHAPES[name] | {"dtype": "bfloat16"} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
