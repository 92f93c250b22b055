"""Embeds 1,000 texts of mixed length, in turns with sentence-transformers."""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from sentence_transformers import SentenceTransformer
from turns import take_turns

from serve import LLM

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = """the of and a to in is that it was for on are as with they at be this from have or by
people water city train history language research market weather library mountain question
measured quickly between several although government photosynthesis unbelievable 1984 3.14"""


def mixed_texts(count: int) -> list[str]:
    """From queries to passages: the median has 50 words, and a few are past the model's limit."""
    chance, words = random.Random(0), WORDS.split()
    lengths = (min(2 + int(chance.lognormvariate(3.87, 0.9)), 400) for _ in range(count))
    return [" ".join(chance.choices(words, k=length)) + "." for length in lengths]


def texts_per_second(embed: Callable[[list[str]], object], texts: list[str], _: int) -> float:
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--texts", type=int, default=1000, help="default: %(default)s")
    arguments = parser.parse_args()
    texts, peer = mixed_texts(arguments.texts), SentenceTransformer(arguments.model)
    # Without the prefix cache, or a decoder would skip most of each later round.
    start = partial(LLM, arguments.model, enable_prefix_caching=False)
    with start() as default, start(dtype="float32") as exact:

        def ours(llm: LLM, some: list[str]) -> np.ndarray:
            outputs = llm.embed(some, truncate_prompt_tokens=-1, use_tqdm=False)
            return np.array([output.outputs.embedding for output in outputs])

        ways = {
            "sentence-transformers": partial(peer.encode, show_progress_bar=False),
            "Lockstep": partial(ours, default),
            "Lockstep, dtype float32": partial(ours, exact),
        }
        vectors = {name: embed(texts) for name, embed in ways.items()}  # which warms them up too
        for name in list(ways)[1:]:
            difference = np.abs(vectors[name] - vectors["sentence-transformers"]).max()
            print(f"{name}: differs by at most {difference:.1e}")
        contenders = {name: partial(texts_per_second, way, texts) for name, way in ways.items()}
        take_turns(f"Texts a second, of {len(texts):,}", contenders, arguments.rounds)


if __name__ == "__main__":
    main()
