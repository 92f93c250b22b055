"""Writes tiny checkpoints as GGUF, with the gguf package and its own map of tensor names.

What is reordered or folded here follows llama.cpp's converter.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
_PAIRED = "llama", "granitemoe", "granitehybrid"
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts_per_tok": "expert_used_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_num_key_heads": "ssm.group_count",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "mamba_n_heads": "ssm.time_step_rank",
    "mamba_n_groups": "ssm.group_count",
    "mamba_d_state": "ssm.state_size",
    "mamba_d_conv": "ssm.conv_kernel",
}


def write_gguf(path, architecture, metadata, tensors, **splitting):
    """A tensor is an array of floats, or its bytes with their type. Returns the first file."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def convert(folder, architecture="llama"):
    """A folder's metadata and its tensors, in float32."""
    config = json.loads((folder / "config.json").read_text())
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], config["num_hidden_layers"])
    tensors = {}
    for name, tensor in _stacked(load_file(folder / "model.safetensors")).items():
        for part, values in _converted(architecture, config, name, tensor.float()):
            target = names.get_name(part, (".weight", ".bias")) if "blk." not in part else part
            assert target, part
            tensors[target] = values.contiguous().numpy()
    metadata = {f"{architecture}.{key}": value for key, value in _shape(config).items()}
    if (folder / "tokenizer.json").is_file():
        metadata |= vocabulary(json.loads((folder / "tokenizer.json").read_text()))
        metadata["tokenizer.chat_template"] = (folder / "chat_template.jinja").read_text()
    return metadata, tensors


def vocabulary(definition, pre="gpt-2"):
    """Of a byte-level tokenizer whose first two tokens are BOS and EOS."""
    ids, added = definition["model"]["vocab"], {t["id"] for t in definition["added_tokens"]}
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(ids, key=ids.get),
        "token_type": [3 if id_ in added else 1 for id_ in range(len(ids))],
        "merges": [" ".join(pair) for pair in definition["model"]["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": True,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def random_blocks(shape, kind, seed=0):
    """Weights of about the size that `save_model` gives. The package cannot make K-quants."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = rng.integers(120, 123, len(blocks))
        return blocks.reshape(*shape[:-1], -1), kind
    ends = {Type.Q2_K: slice(-4, None), Type.Q3_K: slice(-2, None), Type.Q6_K: slice(-2, None)}
    two = kind in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)
    scales = blocks[:, ends.get(kind, slice(4 if two else 2))].view(np.float16)
    # Mins that put the mean weight near zero, or every output would be the same.
    mins = {Type.Q4_1: -7.5, Type.Q5_1: -15.5, Type.Q2_K: 1.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}
    scales[:] = rng.uniform(0.5, 1, (len(blocks), 1)) * [1, mins.get(kind, 0)][: scales.shape[1]]
    scales[:] = scales * (1.5 * shape[-1] ** -0.5 / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(*shape[:-1], -1), kind


def _shape(config):
    keys = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    rope = config.get("rope_parameters") or {}
    full, local = rope.get("full_attention", rope), rope.get("sliding_attention")
    keys["rope.freq_base"] = float(full.get("rope_theta", 10000))
    if full.get("rope_type") in ("linear", "yarn"):
        keys |= {"rope.scaling.type": full["rope_type"], "rope.scaling.factor": full["factor"]}
    if original := full.get("original_max_position_embeddings"):
        keys["rope.scaling.original_context_length"] = original
    if strength := full.get("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * strength
    if local:
        keys["rope.freq_base_swa"] = float(local["rope_theta"])
        sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
        keys["attention.sliding_window_pattern"] = sliding
    if size := config.get("linear_value_head_dim"):
        keys["ssm.inner_size"] = size * config["linear_num_value_heads"]
        keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
    if expand := config.get("mamba_expand"):
        keys |= {"ssm.inner_size": expand * config["hidden_size"], "rope.scaling.finetuned": False}
    if size := config.get("qk_nope_head_dim"):
        keys["attention.key_length_mla"] = size + config["qk_rope_head_dim"]
    return keys


def _stacked(tensors):
    experts, others = defaultdict(dict), {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[match[1] + match[3]][int(match[2])] = tensor
        else:
            others[name] = tensor
    return others | {n: torch.stack([t for _, t in sorted(e.items())]) for n, e in experts.items()}


def _converted(architecture, config, name, tensor):
    layer = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
    if ".linear_attn." in name:
        tensor = _tiled(config, name, tensor)
    elif name.endswith("norm.weight") and architecture in ("gemma3", "qwen35"):
        tensor = tensor + 1
    if architecture in _PAIRED and (match := re.search(r"\.([qk])_proj\.", name)):
        heads = config["num_attention_heads" if match[1] == "q" else "num_key_value_heads"]
        tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if name.endswith("input_linear.weight"):
        suffix = "shexp" if "shared" in name else "exps"
        gate, up = tensor.chunk(2, dim=-2)
        return [
            (f"{layer}.ffn_gate_{suffix}.weight", gate),
            (f"{layer}.ffn_up_{suffix}.weight", up),
        ]
    if architecture == "gpt-oss" and ".experts." in name:
        suffix, tensor = ("bias", tensor) if "bias" in name else ("weight", tensor.mT)
        parts = (
            {"down": tensor} if "down" in name else {"gate": tensor[:, ::2], "up": tensor[:, 1::2]}
        )
        return [(f"{layer}.ffn_{part}_exps.{suffix}", each) for part, each in parts.items()]
    if name.endswith("kv_b_proj.weight"):
        sizes = [config["qk_nope_head_dim"], config["v_head_dim"]]
        keys, values = tensor.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
        return [(f"{layer}.attn_k_b.weight", keys.mT), (f"{layer}.attn_v_b.weight", values)]
    renames = {
        "dt_bias": "dt_proj.bias",
        "correction_bias": "correction.bias",
        "sinks": "sinks.weight",
    }
    for theirs, ours in renames.items():
        name = name.replace(theirs, ours)
    if name.endswith("shared_expert_gate.weight") or "conv1d.weight" in name:
        tensor = tensor.squeeze()
    return [(name, -tensor.exp() if name.endswith("A_log") else tensor)]


def _tiled(config, name, tensor):
    """Value heads take turns among the key heads."""
    if ".norm." in name:
        return tensor
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    first = 2 * key_heads * config["linear_key_head_dim"] * ("qkv" in name or "conv1d" in name)
    rows = tensor.T if "out_proj" in name else tensor
    values = rows[first:].unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1)
    rows = torch.cat([rows[:first], values.flatten(0, 2)])
    return rows.T if "out_proj" in name else rows
