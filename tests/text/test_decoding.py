"""Text that is decoded a token at a time, against the tokenizer's decoding of it all."""

import json
import random
import shutil

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from serve import LLM, SamplingParams, StructuredOutputsParams
from serve.text.detokenizer import Detokenizer
from serve.text.stop_strings import StoppableText
from serve.text.tokenizer import Tokenizer
from tests.checkpoints import VOCAB_SIZE

SAMPLE = "Hello there, 访问🌶 the  fox é\n jumps"


@pytest.fixture(scope="module")
def sentencepiece_folder(tiny, tmp_path_factory):
    """A model whose only tokenizer file is `tokenizer.model`, trained as Llama 2's was."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny / name, folder)
    words = ["Hello", "there", "the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog,"]
    rng = random.Random(0)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(" ".join(rng.choices(words, k=8)) for _ in range(200)),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB_SIZE,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return folder


@pytest.fixture(scope="module", params=["tiny", "sentencepiece_folder"])
def tokenizer(request):
    return Tokenizer(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(tiny)


def stream(tokenizer, prompt, output):
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special_ids)
    return "".join(map(detokenizer.push, output))


@settings(derandomize=True, database=None, deadline=None)
@given(parts=st.lists(st.sampled_from([*SAMPLE, *SAMPLE.split(), " Hello"]), min_size=1))
def test_prompt_and_streamed_text_make_the_decoding_of_all_ids(tokenizer, parts):
    ids = tokenizer.encode("".join(parts), add_special_tokens=False)
    for cut in range(len(ids)):
        if "\ufffd" not in (prompt := tokenizer.decode(ids[:cut])):
            assert prompt + stream(tokenizer, ids[:cut], ids[cut:]) == tokenizer.decode(ids)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(ids=st.lists(st.integers(0, VOCAB_SIZE + 8)))
def test_any_ids_stream_to_the_characters_of_their_decoding(byte_level, ids):
    whole = byte_level.decode([id_ for id_ in ids if id_ not in byte_level.special_ids])
    assert stream(byte_level, [], ids) == whole.rstrip("\ufffd")


def test_the_bytes_of_partial_tokens_join_into_their_character(tokenizer):
    ids = tokenizer.encode("🌶", add_special_tokens=False)[-4:]
    assert b"".join(map(tokenizer.partial_bytes, ids)).decode() == "🌶"


def test_output_cut_inside_a_character_ends_before_it(tokenizer):
    ids = tokenizer.encode("访问🌶", add_special_tokens=False)
    texts = {stream(tokenizer, [], ids[:cut]) for cut in range(len(ids) + 1)}
    assert texts == {"", "访", "访问", "访问🌶"}


def test_a_stray_byte_costs_no_other_text(tokenizer):
    ids = tokenizer.encode("访问 fox", add_special_tokens=False)
    third = next(i for i in range(len(ids)) if tokenizer.decode(ids[:i]) == "访")
    assert stream(tokenizer, [], ids[: third + 1] + ids[third + 3 :]) == "访\ufffd fox"


def test_a_prompt_cut_inside_a_character_costs_the_output_no_text(tokenizer):
    ids = tokenizer.encode("访问", add_special_tokens=False)
    assert stream(tokenizer, ids[:-2], ids[-3:]) == "问"


def whole_stream(tokenizer, output):
    detokenizer = Detokenizer(tokenizer, [])
    return "".join(map(detokenizer.push, output)) + detokenizer.flush()


@pytest.mark.parametrize("run", ["stray", "lead", "real", "unknown"])
def test_a_long_run_of_stray_bytes_is_decoded_in_linear_time_and_kept(tokenizer, monkeypatch, run):
    lead, _, stray = real = tokenizer.encode("\ufffd", add_special_tokens=False)[-3:]
    unit = {"stray": [stray], "lead": [lead], "real": real, "unknown": [VOCAB_SIZE + 1]}[run]
    output, decode, decoded = unit * 4000 + real, tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    assert whole_stream(tokenizer, output) == "\ufffd" * (1 if run == "unknown" else 4001)
    assert sum(decoded) < 12 * len(output)


def test_a_real_replacement_character_at_the_end_is_in_the_output(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["a\ufffd"]))
    assert llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].text == "a\ufffd"


def test_a_skipped_special_token_does_not_swallow_the_next_space(tokenizer):
    ids = tokenizer.encode("Hello there", add_special_tokens=False)
    cut = len(tokenizer.encode("Hello", add_special_tokens=False))
    output = [tokenizer.eos_token_id, *ids[cut:]]
    assert stream(tokenizer, [*ids[:cut], tokenizer.eos_token_id], output) == " there"


@pytest.mark.parametrize("with_config", [False, True])
def test_a_sentencepiece_model_alone_is_a_tokenizer(sentencepiece_folder, tmp_path, with_config):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    if with_config:
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    oracle = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    params = SamplingParams(temperature=0, max_tokens=2, logit_bias={oracle["▁Hello"]: 100})
    result = LLM(folder).generate(SAMPLE, params, use_tqdm=False)[0]
    assert result.prompt_token_ids == [oracle.bos_id(), *oracle.encode(SAMPLE)]
    assert result.outputs[0].text == " Hello Hello"


def test_a_sentencepiece_model_follows_a_grammar_to_the_space(sentencepiece_folder):
    choices = ["Hello there", " the 访问"]
    params = SamplingParams(
        n=12, seed=0, max_tokens=30, structured_outputs=StructuredOutputsParams(choice=choices)
    )
    with LLM(sentencepiece_folder) as llm:
        [result] = llm.generate("dog", params, use_tqdm=False)
    assert {out.text for out in result.outputs} == set(choices)


def feed(pieces, stops, include_stop=False):
    text, shown = StoppableText(stops, include_stop), []
    for piece in pieces:
        if text.append(piece, may_stop=True):
            break
        shown.append(text.settled())
    return shown, text.text


def test_a_possible_stop_is_held_back_and_released_if_none_comes():
    pieces = ["The quick", " brown", " f"]
    held = ["The quick", "The quick br", "The quick br"]
    assert feed([*pieces, "ox"], ["own fo"]) == (held, "The quick br")
    assert feed([*pieces, "ly"], ["own fo"])[0] == [*held, "The quick brown fly"]
    assert feed([*pieces, "ox"], ["own fo"], include_stop=True)[1] == "The quick brown fo"


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3)
)
def test_stopping_does_not_depend_on_how_the_text_is_split(pieces, stops):
    shown, final = feed(pieces, stops)
    assert final == feed("".join(pieces), stops)[1]
    assert all(final.startswith(text) for text in shown)
    assert not any(stop in final for stop in stops)


WORDS = ["Hello", "there,", "fox", "访问🌶", "1234567", " ", "\n", "</s>", "THE", "dog."]


def prose(characters):
    return " ".join(random.Random(0).choices(WORDS, k=characters // 5))


@pytest.fixture
def tokenized(llm, monkeypatch):
    """The length of each text that is tokenized."""
    lengths, encode = [], llm._frontend.tokenizer.encode
    monkeypatch.setattr(
        llm._frontend.tokenizer,
        "encode",
        lambda text, *a: lengths.append(len(text)) or encode(text, *a),
    )
    return lengths


@pytest.mark.parametrize("unit", [prose(1000), "a", " ", "访"], ids=range(4))
@pytest.mark.parametrize("chat", [False, True])
def test_little_of_an_8_mb_prompt_is_tokenized_to_refuse_or_truncate_it(llm, tokenized, unit, chat):
    text = unit * (8 * 2**20 // len(unit.encode()))
    send, prompt = (llm.chat, [{"role": "user", "content": text}]) if chat else (llm.generate, text)
    with pytest.raises(ValueError, match="over 512 tokens but the context holds 512"):
        send(prompt, use_tqdm=False)
    assert sum(tokenized) < 20_000
    params = SamplingParams(max_tokens=1, truncate_prompt_tokens=-1)
    assert len(send(prompt, params, use_tqdm=False)[0].prompt_token_ids) == 511
    assert sum(tokenized) < 60_000


def test_a_text_that_fits_is_never_said_to_exceed_and_its_tail_has_the_same_tokens(tokenizer):
    text = prose(100_000)
    ids = tokenizer.encode(text)
    assert not tokenizer.surely_exceeds(text, len(ids))
    assert tokenizer.surely_exceeds(text, len(ids) // 3)
    for count in (1, 9000, len(ids) // 3, len(ids) - 1):
        tail = tokenizer.encode_tail(text, count, True)
        assert len(tail) > count
        assert tail[-count:] == ids[-count:]


def test_a_long_text_fits_if_a_token_takes_in_its_spaces(edited):
    definition = json.loads((edited() / "tokenizer.json").read_text())
    added = [token | {"rstrip": True} for token in definition["added_tokens"]]
    text = "</s>" + " " * 100_000 + "Hello"
    with LLM(edited("tokenizer.json", added_tokens=added)) as llm:
        assert len(llm.generate(text, use_tqdm=False)[0].prompt_token_ids) < 10
