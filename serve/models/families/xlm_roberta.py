"""XLM-RoBERTa: RoBERTa with a multilingual vocabulary. Its `model_type` has a hyphen."""

from serve.models.families import roberta

FAMILY = roberta.FAMILY
