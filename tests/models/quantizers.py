"""Quantizers that write each format's tensors, and give the floats that those stand for.

Values come from compressed-tensors, or from transformers for MXFP4. GPTQ's and AWQ's words are
built here bit by bit, since their makers' packages do not install beside today's transformers.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


@dataclass
class Format:
    config: dict
    quantize: Callable  # a matrix -> its tensors by the last word of their names, and its floats
    file: str = "config.json"


def words(codes, bits):
    """Each row's codes as one string of bits, the lowest first, in words of 32."""
    string = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    string = np.pad(string, ((0, 0), (0, -string.shape[1] % 32)))
    return torch.from_numpy(np.packbits(string, axis=1, bitorder="little").view("<i4").copy())


def round_by_groups(weight, bits, group, symmetric, shuffled=False):
    """Codes, [outputs, groups] of scales and zero points, each input's group, and the floats."""
    inputs, most = weight.shape[1], 2**bits - 1
    g_idx = torch.arange(inputs) // (inputs if group == -1 else group)
    g_idx = g_idx[torch.randperm(inputs)] if shuffled else g_idx
    sizes = torch.stack([weight[:, g_idx == g].abs().amax(1) for g in g_idx.unique()], dim=1)
    scales = (2 * sizes / most).half()
    zeros = torch.full(scales.shape, (most + 1) // 2)
    if not symmetric:
        zeros = (zeros + torch.randint(-2, 3, scales.shape)).clamp(0, most)
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, most).long()
    return codes, scales, zeros, g_idx, (codes - zeros[:, g_idx]) * scales[:, g_idx].float()


def pack_gptq(codes, scales, zeros, g_idx, bits, v2=False):
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words((zeros.T - int(not v2)) % 2**bits, bits),
        "scales": scales.T,
        "g_idx": g_idx.int(),
    }


def pack_awq(codes, scales, zeros):
    def evens_first(matrix):
        eights = pad(matrix.T, (0, -len(matrix) % 8)).unflatten(1, (-1, 8))
        return words(torch.cat([eights[..., 0::2], eights[..., 1::2]], dim=-1).flatten(1), 4)

    return {"qweight": evens_first(codes), "qzeros": evens_first(zeros), "scales": scales.T}


def gptq(bits=4, group=32, sym=True, act_order=False, v2=False):
    def quantize(weight):
        *rounded, floats = round_by_groups(weight, bits, group, sym, act_order)
        return pack_gptq(*rounded, bits, v2), floats

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    return Format(config | {"checkpoint_format": "gptq_v2" if v2 else "gptq"}, quantize)


def awq(group=32):
    def quantize(weight):
        *rounded, _, floats = round_by_groups(weight, 4, group, symmetric=False)
        return pack_awq(*rounded), floats

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return Format(config, quantize)


def compressed(layout, act_order=False, **weights):
    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        state = {"weight": weight, **_calibrate(weight, args)}
        tensors = compressor.compress(state, scheme)
        if "fp4" in layout:  # whose compressors would round the floats to bfloat16
            values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
            scales = compressor._decompress_scale(tensors["weight_scale"], torch.float32)
            gain = tensors.get("weight_global_scale")
            return tensors, dequantize(values, scales, args=args, global_scale=gain)
        return tensors, compressor.decompress(tensors, scheme)["weight"].float()

    def shuffled(weight):
        """The library no longer writes act-order, so its columns are moved after the rounding."""
        codes, scales, _, g_idx, floats = round_by_groups(
            weight, args.num_bits, args.group_size, args.symmetric, shuffled=True
        )
        tensors = {"weight_packed": words(codes, args.num_bits), "weight_scale": scales}
        return tensors | {"weight_g_idx": g_idx.int()}, floats

    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Format(config, shuffled if act_order else quantize)


def _calibrate(weight, args):
    outputs, inputs = weight.shape
    height = outputs if args.strategy == "tensor" else 1
    rows, columns = args.block_structure or (height, args.group_size or inputs)
    tiles = pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    tiles = tiles.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    gain = generate_gparam(low.min(), high.max()) if args.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(low, high, args, gain)
    if args.strategy == "tensor":
        scales, zeros = scales[0], zeros[0]
    state = {"weight_scale": scales, "weight_zero_point": zeros}
    return state if gain is None else state | {"weight_global_scale": gain}


def respelled(original, config, file="config.json", **changes):
    """The same values as another tool writes them: each change is a new word and a function."""

    def quantize(weight):
        tensors, floats = original.quantize(weight)
        for old, (new, change) in changes.items():
            tensors[new] = change(tensors.pop(old))
        return tensors | {"input_scale": torch.ones(())}, floats

    return Format(config, quantize, file)


def mxfp4():
    def quantize(weight):
        tensors, _ = FORMATS["compressed MXFP4"].quantize(weight)
        blocks, scales = tensors["weight_packed"].unflatten(1, (-1, 16)), tensors["weight_scale"]
        floats = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
        return {"weight_blocks": blocks, "weight_scales": scales}, floats[0].T

    return Format({"quant_method": "mxfp4"}, quantize)


def _fp8(**strategy):
    return compressed("float-quantized", type="float", num_bits=8, **strategy)


def _packed(bits, **more):
    return compressed("pack-quantized", num_bits=bits, **more)


def _modelopt(original, algorithm, **changes):
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
    return respelled(original, config, "hf_quant_config.json", **changes)


_FP4 = {"type": "float", "num_bits": 4}
_NVFP4 = compressed(
    "nvfp4-pack-quantized",
    **_FP4,
    strategy="tensor_group",
    group_size=16,
    scale_dtype=torch.float8_e4m3fn,
)
_E8M0 = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
_BY_TENSOR, _BY_ROW = _fp8(strategy="tensor"), _fp8(strategy="channel")
FORMATS = {
    "GPTQ": gptq(),
    "GPTQ act-order": gptq(act_order=True),
    "GPTQ v2 asymmetric act-order": gptq(group=64, sym=False, act_order=True, v2=True),
    "GPTQ 2 bits asymmetric": gptq(2, sym=False),
    "GPTQ 3 bits": gptq(3),
    "GPTQ 3 bits asymmetric": gptq(3, sym=False),
    "GPTQ 8 bits by row": gptq(8, group=-1),
    "GPTQ 8 bits asymmetric": gptq(8, sym=False),
    "AWQ": awq(),
    "W4A16": _packed(4, group_size=32),
    "W4A16 asymmetric": _packed(4, group_size=32, symmetric=False),
    "W4A16 act-order": _packed(4, group_size=32, act_order=True),
    "W5A16": _packed(5, group_size=32),
    "W6A16 asymmetric": _packed(6, strategy="channel", symmetric=False),
    "W8A16": _packed(8, strategy="channel"),
    "W8A16 asymmetric": _packed(8, group_size=32, symmetric=False),
    "W8A8": compressed("int-quantized", strategy="channel"),
    "W8A8 asymmetric by tensor": compressed("int-quantized", strategy="tensor", symmetric=False),
    "W4A8": compressed("int-quantized", num_bits=4, group_size=32),
    "compressed FP8": _BY_ROW,
    "compressed FP8 by block": _fp8(strategy="block", block_structure=[16, 64]),
    "compressed NVFP4": _NVFP4,
    "compressed MXFP4": compressed("mxfp4-pack-quantized", **_FP4, **_E8M0),
    "compressed MXFP8": compressed("mxfp8-quantized", type="float", **_E8M0),
    "FP8 by block": respelled(
        _fp8(strategy="block", block_structure=[32, 32]),
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        weight_scale=("weight_scale_inv", torch.clone),
    ),
    "FP8 by tensor": respelled(_BY_TENSOR, {"quant_method": "fp8"}),
    "Mistral FP8": respelled(
        _BY_TENSOR,
        {"quant_method": "fp8", "weight_block_size": None},
        weight_scale=("qscale_weight", torch.squeeze),
    ),
    "fbgemm FP8": respelled(_BY_ROW, {"quant_method": "fbgemm_fp8"}),
    "ModelOpt FP8": _modelopt(_BY_TENSOR, "FP8", weight_scale=("weight_scale", torch.squeeze)),
    "ModelOpt FP8 by block": _modelopt(
        _fp8(strategy="block", block_structure=[128, 128]),
        "fp8_pb_wo",
        weight_scale=("weight_scale", lambda scales: scales[:, None, :, None]),
    ),
    "ModelOpt NVFP4": _modelopt(
        _NVFP4,
        "NVFP4",
        weight_packed=("weight", torch.clone),
        weight_global_scale=("weight_scale_2", lambda divisor: 1 / divisor.squeeze()),
    ),
    "MXFP4": mxfp4(),
}


def save_tensors(tensors, folder):
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(copies, folder / "model.safetensors")


def state_format(folder, config, file="config.json"):
    if file == "config.json":
        config = json.loads((folder / file).read_text()) | {"quantization_config": config}
    (folder / file).write_text(json.dumps(config))


def quantize_model(folder, format_, choose=None, transposed=False):
    """Two folders beside a model's: it quantized, and the floats that this stands for.

    `choose` gives each matrix's format by its name, or None. By default, all but routers and the
    vocabulary have `format_`. If `transposed`, stacked experts are [experts, inputs, outputs].
    """
    torch.manual_seed(0)
    choose = choose or (lambda name: format_ if _is_usual(name) else None)
    stored, floats = {}, load_file(folder / "model.safetensors")
    for name, weight in floats.items():
        stacked = weight.ndim == 3 and "conv" not in name
        if not (stacked or (weight.ndim == 2 and "bias" not in name)) or not choose(name):
            stored[name] = weight
            continue
        if stacked:
            tensors, floats[name] = _quantize_experts(choose(name), weight, transposed)
        else:
            tensors, floats[name] = choose(name).quantize(weight)
        stored |= {_name(name, word): tensor for word, tensor in tensors.items()}
    copies = [shutil.copytree(folder, f"{folder}-{end}") for end in ("quantized", "floats")]
    quantized, plain = map(type(folder), copies)
    save_tensors(stored, quantized)
    save_tensors(floats, plain)
    state_format(quantized, format_.config, format_.file)
    return quantized, plain


def _is_usual(name):
    return ".layers." in name and not any(word in name for word in ("router", "gate.weight"))


def _quantize_experts(format_, weights, transposed):
    each, floats = zip(*map(format_.quantize, weights.mT if transposed else weights), strict=True)
    tensors = {word: torch.stack([expert[word] for expert in each]) for word in each[0]}
    if transposed and "weight" in tensors:
        tensors = {word: t.mT if t.ndim == 3 else t for word, t in tensors.items()}
    return tensors, torch.stack(floats).mT if transposed else torch.stack(floats)


def _name(weight, word):
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + word
    return weight + (word.removeprefix("weight") if "weight" in word else f"_{word}")
