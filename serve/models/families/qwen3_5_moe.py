"""Qwen3.5 with experts as it is published, beside a vision encoder."""

from serve.models.config_reader import multimodal
from serve.models.families import qwen3_5_moe_text

FAMILY = multimodal("Qwen3_5MoeForConditionalGeneration", qwen3_5_moe_text.FAMILY)
