"""Qwen3-VL: for text it is Qwen3, since its three kinds of position are then all the same."""

from serve.models.config_reader import multimodal
from serve.models.families import qwen3

FAMILY = multimodal("Qwen3VLForConditionalGeneration", qwen3.FAMILY)
