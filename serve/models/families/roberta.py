"""RoBERTa: BERT, with positions that are counted from after the id of the padding token."""

from serve.models.config_reader import Family, ModelConfig
from serve.models.families.bert import ENCODER_NAMES, UNUSED, read_encoder
from serve.models.spec import ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    return read_encoder(config, int(config.pad_token_id))


FAMILY = Family("Roberta", read, {"roberta.": "", **ENCODER_NAMES}, UNUSED)
