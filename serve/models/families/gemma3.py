"""Gemma 3 as it is published, with its encoders."""

from serve.models.config_reader import multimodal
from serve.models.families import gemma3_text

FAMILY = multimodal("Gemma3ForConditionalGeneration", gemma3_text.FAMILY)
