"""Gemma 4 as it is published, with its encoders."""

from serve.models.config_reader import multimodal
from serve.models.families import gemma4_text

FAMILY = multimodal("Gemma4ForConditionalGeneration", gemma4_text.FAMILY)
