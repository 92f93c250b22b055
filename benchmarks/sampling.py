"""What sampling with a temperature and top_p costs against greedy decoding."""

from functools import partial

from turns import generated, parse_arguments, take_turns, timed

from serve import LLM, SamplingParams

WAYS = {
    "greedy": {"temperature": 0},
    "temperature 0.8, top_p 0.95": {"temperature": 0.8, "top_p": 0.95},
}
SHAPES = {"one stream": (1, 64), "32 streams": (32, 32)}  # requests, and tokens for each


def tokens_per_second(llm: LLM, requests: int, tokens: int, way: dict, round_index: int) -> float:
    # Real text, since the cost of top_p depends on how the probability is spread. It is shorter
    # than a block, so that neither way finds it cached.
    prompts = [f"Story {i}. Once upon a time" for i in range(requests)]
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=round_index, **way)
    results, seconds = timed(llm, prompts, params)
    return sum(map(len, generated(results))) / seconds


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=21)
    with LLM(arguments.model) as llm:
        for title, shape in SHAPES.items():
            contenders = {
                name: partial(tokens_per_second, llm, *shape, way) for name, way in WAYS.items()
            }
            contenders["greedy"](0)  # to warm up
            take_turns(f"Tokens a second, {title}", contenders, arguments.rounds)


if __name__ == "__main__":
    main()
