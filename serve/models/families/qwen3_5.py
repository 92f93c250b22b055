"""Qwen3.5 as it is published, beside a vision encoder."""

from serve.models.config_reader import multimodal
from serve.models.families import qwen3_5_text

FAMILY = multimodal("Qwen3_5ForConditionalGeneration", qwen3_5_text.FAMILY)
