"""Gemma 4 12B, whose text model is Gemma 4's without experts or per-layer embeddings."""

from serve.models.config_reader import multimodal
from serve.models.families import gemma4_text

FAMILY = multimodal("Gemma4UnifiedForConditionalGeneration", gemma4_text.FAMILY)
