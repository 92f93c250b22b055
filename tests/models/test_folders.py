"""Model folders as trainers and publishers really save them."""

import base64
import json
import random
import shutil

import pytest
import sentencepiece
import torch

from serve import LLM, SamplingParams
from serve.text.defaults import read_eos_token_ids
from serve.text.tokenizer import Tokenizer
from tests.models.test_loading import generate, refusal, rewrite_weights

TEXT = "Hello there, é the  fox\n jumps"
MERGED = [*(bytes([byte]) for byte in range(256)), b"He", b"ll", b"llo", b"Hello", b"ab", b"bC"]


@pytest.fixture
def bare(tiny, tmp_path):
    """A folder that has no tokenizer yet."""
    shutil.copy(tiny / "config.json", tmp_path)
    return tmp_path


def test_tensors_that_a_trainer_left_behind_are_skipped(edited, llm, caplog):
    left = ["model.layers.0.self_attn.rotary_emb.cos_cached", "v_head.summary.weight"]
    folder = rewrite_weights(edited(), lambda t: t.update({name: torch.ones(3) for name in left}))
    assert generate(LLM(folder)) == generate(llm)
    assert "Skipped 1 tensor(s) outside the model, such as 'v_head.summary.weight'" in caplog.text


@pytest.mark.parametrize("name", ["LLaMAForCausalLM", "FSDPLlamaForCausalLM"])
def test_a_trainers_name_for_the_architecture_loads(edited, llm, name):
    assert generate(LLM(edited(architectures=[name]))) == generate(llm)


def test_sampling_defaults_are_read_as_transformers_takes_them(edited, llm):
    loose = LLM(edited("generation_config.json", top_k=50.0, top_p=0))
    assert loose.get_default_sampling_params().top_k == 50
    greedy = llm.generate("Hello", SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0]
    assert loose.generate("Hello", use_tqdm=False)[0].outputs[0].token_ids == greedy.token_ids


def test_end_tokens_are_found_in_a_text_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": [1, 106]}}))
    assert read_eos_token_ids(tmp_path, 200) == {1, 106}


def test_quantization_stated_in_a_file_of_its_own_is_refused_before_the_weights(bare):
    scheme = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A8_AWQ"}}
    (bare / "hf_quant_config.json").write_text(json.dumps(scheme))
    assert "quantized with ModelOpt and quant_algo 'W4A8_AWQ'" in refusal(bare)


def test_an_adapter_beside_the_weights_is_not_ignored_in_silence(edited):
    folder = edited()
    (folder / "adapter_config.json").write_text("{}")
    assert "adapter_config.json has peft_type None" in refusal(folder)


@pytest.mark.parametrize(
    "options",
    [{"model_type": "unigram"}, {"model_type": "bpe", "add_dummy_prefix": False}],
    ids=["unigram", "no-prefix"],
)
def test_any_sentencepiece_model_gives_its_own_ids(bare, options):
    words, rng = TEXT.split(), random.Random(0)
    with (bare / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(" ".join(rng.choices(words, k=8)) for _ in range(200)),
            model_writer=file,
            vocab_size=300,
            hard_vocab_limit=False,
            byte_fallback=True,
            minloglevel=2,
            **options,
        )
    oracle = sentencepiece.SentencePieceProcessor(str(bare / "tokenizer.model"))
    assert Tokenizer(bare).encode(TEXT) == oracle.encode(TEXT, add_bos=True)


def test_a_byte_level_tokenizer_with_llamas_label_keeps_its_spaces(tiny, edited):
    labelled = Tokenizer(edited("tokenizer_config.json", tokenizer_class="LlamaTokenizerFast"))
    ids = labelled.encode(TEXT, add_special_tokens=False)
    assert (ids, labelled.decode(ids)) == (Tokenizer(tiny).encode(TEXT, False), TEXT)


def test_a_tekken_file_alone_is_a_tokenizer(bare):
    specials = ["<unk>", "<s>", "</s>", "[INST]"]
    sizes = {"default_vocab_size": 4 + len(MERGED), "default_num_special_tokens": 4}
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\s|.", "version": "v7", **sizes},
        "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in MERGED],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(specials)],
    }
    (bare / "tekken.json").write_text(json.dumps(tekken))
    (bare / "chat_template.json").write_text(json.dumps({"chat_template": "[INST]"}))
    tokenizer = Tokenizer(bare)
    assert tokenizer.encode("[INST]Hello") == [1, 3, 4 + MERGED.index(b"Hello")]
    assert tokenizer.decode(tokenizer.encode(TEXT, False)) == TEXT
    assert (tokenizer.eos_token_id, tokenizer.chat_template(None)) == (2, "[INST]")


def test_a_tiktoken_file_is_split_into_words_as_kimi_does(bare):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(MERGED)]
    (bare / "tiktoken.model").write_bytes(b"".join(lines))
    end, think = len(MERGED), len(MERGED) + 2
    added = {
        end: {"content": "[EOS]", "special": True},
        think: {"content": "<think>", "special": False},
    }
    settings = {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (bare / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(bare)
    # A capital starts a word, so b and C stay apart.
    assert tokenizer.encode("<think>Hello bC[EOS]") == [think, MERGED.index(b"Hello"), *b" bC", end]
    assert tokenizer.decode(tokenizer.encode(TEXT + "访问")) == TEXT + "访问"
    assert (tokenizer.eos_token_id, think in tokenizer.special_ids) == (end, False)
