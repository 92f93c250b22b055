"""BERT: an encoder with learned positions, and a LayerNorm after each sum."""

from serve.errors import StartupError
from serve.models.config_reader import Family, ModelConfig, read_activation
from serve.models.rope import Context
from serve.models.spec import EncoderSpec, ModelSpec, Multipliers, NormSpec

ENCODER_NAMES = {
    "encoder.layer.": "model.layers.",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "LayerNorm.": "norm.",
}
UNUSED = ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.", "cls.", "lm_head.")
_TASKS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def read_encoder(config: ModelConfig, padding_id: int | None = None) -> ModelSpec:
    _check(config)
    positions = config.max_position_embeddings
    encoder = EncoderSpec(
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        inner_size=config.intermediate_size,
        activation=read_activation(config.hidden_act, gated=False),
        positions=positions,
        token_types=config.type_vocab_size,
        padding_id=padding_id,
    )
    return ModelSpec(
        family=config.model_type.replace("-", "_"),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=(),
        final_norm=NormSpec(float(config.layer_norm_eps)),
        tied_embeddings=True,
        multipliers=Multipliers(),
        context=Context(positions if padding_id is None else positions - padding_id - 1),
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        encoder=encoder,
    )


def _check(config: ModelConfig) -> None:
    named = (config.architectures or ["Model"])[0]
    if config.is_decoder or not named.endswith(_TASKS):
        raise StartupError(
            f"{'is_decoder' if config.is_decoder else f'The architecture {named}'} is not "
            f"supported: {config.model_type} can embed texts and score pairs."
        )
    if (kind := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise StartupError(f"position_embedding_type {kind!r} is not supported; absolute is.")
    if config.hidden_size % (heads := config.num_attention_heads):
        raise StartupError(f"num_attention_heads ({heads}) does not divide hidden_size.")


FAMILY = Family(
    "Bert",
    read_encoder,
    {"bert.": "", **ENCODER_NAMES, "classifier.": "classifier.out_proj."}
    | {"pooler.dense.": "classifier.dense."},
    UNUSED,
)
