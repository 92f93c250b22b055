"""Models from the hub against sentence-transformers, with the options that users get."""

import random

import pytest
import torch
from torch.testing import assert_close

from serve import LLM
from tests.embedders import embeddings, scores

pytestmark = pytest.mark.large

SENTENCES = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "The ship sailed at dawn, and by noon the coast was out of sight.",
    "Água mole em pedra dura tanto bate até que fura. 你好，世界 🙂",  # noqa: RUF001
    "def main(): return sum(x * x for x in range(10))",
    "Most people in the city take the train to work.",
]
TEXTS = ["", "Hi", *SENTENCES]
TEXTS += [" ".join(random.Random(n).choices(SENTENCES, k=n)) for n in (2, 3, 5, 8, 13, 40)]
CUT = {"truncate_prompt_tokens": -1}


def test_embeddings_match_and_are_the_same_bits_in_any_batch():
    model = "sentence-transformers/all-MiniLM-L6-v2"
    oracle = pytest.importorskip("sentence_transformers").SentenceTransformer(model, device="cpu")
    with LLM(model) as llm:
        together = embeddings(llm, TEXTS, **CUT)
        assert torch.equal(torch.cat([embeddings(llm, each, **CUT) for each in TEXTS]), together)
        assert len(llm.embed(TEXTS[-1], **CUT)[0].prompt_token_ids) == 256
    assert_close(together, oracle.encode(TEXTS, convert_to_tensor=True), atol=1e-3, rtol=0)


def test_scores_match_and_are_the_same_bits_in_any_batch():
    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    oracle = pytest.importorskip("sentence_transformers").CrossEncoder(model, device="cpu")
    with LLM(model) as llm:
        together = scores(llm, query, TEXTS, **CUT)
        assert torch.equal(torch.cat([scores(llm, query, each, **CUT) for each in TEXTS]), together)
    expected = oracle.predict([(query, each) for each in TEXTS], convert_to_tensor=True)
    assert_close(together, expected, atol=1e-3, rtol=0)
