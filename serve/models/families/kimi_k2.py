"""Kimi K2: DeepSeek V3 under a `model_type` of its own, which transformers does not know."""

from serve.models.families import deepseek_v3

FAMILY = deepseek_v3.FAMILY
