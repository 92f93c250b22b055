"""Kimi K2.5: Kimi K2 beside a vision encoder."""

from dataclasses import replace

from serve.models.config_reader import multimodal
from serve.models.families import kimi_k2

# When transformers saves one, it calls the text model's layers blocks, as it does the encoder's.
_TEXT = replace(kimi_k2.FAMILY, renames={**kimi_k2.FAMILY.renames, ".blocks.": ".layers."})
FAMILY = multimodal("KimiK25ForConditionalGeneration", _TEXT)
