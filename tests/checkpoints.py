"""Tiny random checkpoints saved by transformers, and transformers as their oracle."""

import copy
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 331
BOS, EOS = 0, 1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def tiny_config(family, **config):
    """`SHAPE` fills in what is not given, which in a multimodal model is in `text_config`."""
    config = copy.deepcopy(config)  # transformers writes into nested fields
    if "text_config" in config:
        config["text_config"] = SHAPE | config["text_config"]
        return transformers.AutoConfig.for_model(family, **config)
    return transformers.AutoConfig.for_model(family, **SHAPE | config)


def model_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save_model(folder, family="llama", dtype=torch.float32, save=None, **config):
    """Norms and biases are random and the weights large, or a wrong model would pass too."""
    torch.manual_seed(0)
    config = tiny_config(family, **config)
    model = model_class(config).from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
        elif name.endswith("A_log"):  # some heads forget at once, and some hardly ever
            parameter.data.normal_(-3, 2)
        else:
            parameter.data.normal_(1 if "norm" in name or "scale" in name else 0, 0.3)
    for name, buffer in model.named_buffers():
        if name in model.state_dict():
            buffer.normal_(1 if "scalar" in name else 0, 0.2)
    model.to(dtype).save_pretrained(folder, **save or {})
    return folder


def save_hybrid(folder, pattern, window, **config):
    """With a layer for each letter of the pattern: W has a window, and F sees everything."""
    kinds = [{"W": "sliding_attention", "F": "full_attention"}[letter] for letter in pattern]
    layers = {"num_hidden_layers": len(kinds), "layer_types": kinds}
    windows = {"use_sliding_window": True, "sliding_window": window}
    return save_model(folder, "qwen2", **layers | windows | config)


def save_recurrent(folder, pattern, **config):
    """With a layer for each letter of the pattern: R is recurrent, and F attends to everything."""
    kinds = [{"R": "linear_attention", "F": "full_attention"}[letter] for letter in pattern]
    layers = {"num_hidden_layers": len(kinds), "layer_types": kinds, "head_dim": 24}
    heads = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 19}
    return save_model(folder, "qwen3_5_text", **layers | heads | sizes | config)


def save_tokenizer(folder):
    """Byte-level BPE with few merges, which adds BOS to text and has a template that writes it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "The quick brown fox jumps over the lazy dog. Hello there, user and assistant and system"
    tokenizer.train_from_iterator([text, text.upper()], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return folder


def load_oracle(model, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(model)
    capped = getattr(config, "attn_logit_softcapping", None)  # which only eager attention applies
    return model_class(config).from_pretrained(
        model,
        dtype=dtype,
        experts_implementation="eager",
        attn_implementation="eager" if capped else None,
    )


@torch.inference_mode()
def oracle_logprobs(oracle, token_ids):
    """[positions, vocabulary]: row i is the distribution of token i + 1."""
    return oracle(torch.tensor([token_ids])).logits[0].log_softmax(dim=-1)


def assert_matches_oracle(oracle, result, tolerance=1e-3):
    """For a greedy result with logprobs and prompt logprobs."""
    prompt, output = result.prompt_token_ids, result.outputs[0]
    expected = oracle_logprobs(oracle, prompt + output.token_ids[:-1])
    assert output.token_ids == expected[len(prompt) - 1 :].argmax(dim=-1).tolist()
    entries = result.prompt_logprobs[1:] + output.logprobs
    for row, token, entry in zip(expected, prompt[1:] + output.token_ids, entries, strict=True):
        assert token in entry
        assert max(abs(row[id_] - got.logprob) for id_, got in entry.items()) < tolerance


def random_prompt(length, seed=0, vocab_size=VOCAB_SIZE):
    generator = torch.Generator().manual_seed(seed)
    return {
        "prompt_token_ids": torch.randint(2, vocab_size, [length], generator=generator).tolist()
    }


def answer(result):
    """Everything about a result that must be the same every time."""
    return [(out.token_ids, out.logprobs, out.text) for out in result.outputs]


def shaken_copy(folder, target, drop=None, change=None):
    """The same model with other weights: each tensor `change`d, by default at random."""
    torch.manual_seed(1)
    change = change or (lambda _, tensor: tensor + 0.03 * torch.randn_like(tensor))
    shutil.copytree(folder, target, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    changed = {name: change(name, each.clone()) for name, each in tensors.items() if name != drop}
    save_file(changed, target / "model.safetensors")
    return target
