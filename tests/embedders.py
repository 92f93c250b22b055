"""Tiny random models that embed or score, and transformers as their oracle."""

import json
import random
import string

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import save_model, save_tokenizer

ENCODERS = ["bert", "roberta", "xlm-roberta"]
SHAPE = {
    "vocab_size": 64,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 130,
    "layer_norm_eps": 1e-3,
}
LETTERS = string.ascii_lowercase


def text(letters, seed=0):
    """Each of its letters is one token, or a little less in a decoder's tokenizer."""
    return "".join(random.Random(seed).choices(LETTERS, k=letters))


def save_encoder(folder, family="bert", scoring=False, **config):
    """Norms and biases are random and the weights large, or a wrong model would pass too."""
    torch.manual_seed(0)
    shape = SHAPE | {"type_vocab_size": 2 if family == "bert" else 1, "num_labels": 1}
    config = transformers.AutoConfig.for_model(family, **shape | config)
    model = _model_class(scoring).from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
        else:
            parameter.data.normal_(name.endswith("Norm.weight"), 0.3)
    model.save_pretrained(folder)
    if family == "bert":  # the oldest form, with nothing but a vocabulary
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        entries = [*specials, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
        (folder / "vocab.txt").write_text("\n".join(entries))
    else:
        entries = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *LETTERS]
        tokenizer = transformers.XLMRobertaTokenizer(vocab=[(entry, -1.0) for entry in entries])
        tokenizer.save_pretrained(folder)
    return folder


def save_decoder_embedder(folder, family="qwen3", **config):
    """As Qwen3-Embedding is stored: it claims to generate, but has no head and no "model."."""
    save_tokenizer(save_model(folder, family, **config))
    tensors = load_file(folder / "model.safetensors")
    tensors.pop("lm_head.weight", None)
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(bare, folder / "model.safetensors", {"format": "pt"})
    return add_modules(folder, "lasttoken")


def add_modules(folder, pooling, after=("Normalize",), text=None, model=None):
    """The files of sentence-transformers. `pooling` is a mode, or all of that module's config."""
    kinds = ["Transformer", "Pooling", *after]
    files = {
        "modules.json": [
            {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
            for i, kind in enumerate(kinds)
        ],
        "1_Pooling/config.json": {"pooling_mode": pooling} if isinstance(pooling, str) else pooling,
        "sentence_bert_config.json": text or {},
        "config_sentence_transformers.json": model or {},
    }
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _model_class(scoring):
    return transformers.AutoModelForSequenceClassification if scoring else transformers.AutoModel


class Oracle:
    """Runs one text or pair at a time, so that nothing is padded."""

    def __init__(self, folder, scoring=False):
        self.model = _model_class(scoring).from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def __call__(self, *texts, max_length=None):
        limit = {"truncation": True, "max_length": max_length} if max_length else {}
        return self.model(**self.tokenizer(*([t] for t in texts), return_tensors="pt", **limit))

    def embed(self, text, mode, normalize=True, **options):
        rows = self(text, **options).last_hidden_state[0]
        vector = {"cls": rows[0], "mean": rows.mean(dim=0), "lasttoken": rows[-1]}[mode]
        return vector / vector.norm() if normalize else vector

    def logit(self, query, document, **options):
        return self(query, document, **options).logits[0, 0]


def embeddings(llm, prompts, **options):
    outputs = llm.embed(prompts, use_tqdm=False, **options)
    return torch.tensor([output.outputs.embedding for output in outputs])


def scores(llm, queries, documents, **options):
    outputs = llm.score(queries, documents, use_tqdm=False, **options)
    return torch.tensor([output.outputs.score for output in outputs])
