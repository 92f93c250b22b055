"""Llama 4 as published, beside its vision encoder."""

from serve.models.config_reader import multimodal
from serve.models.families import llama4_text

FAMILY = multimodal("Llama4ForConditionalGeneration", llama4_text.FAMILY)
