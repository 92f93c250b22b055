"""One stream's speed with and without n-gram speculation, where drafts hit and where they miss.

The prompts are cached before the clock starts, so the figures are of generation alone.
"""

from functools import partial

from turns import KV_BYTES, generated, parse_arguments, take_turns, timed

from serve import LLM, RequestOutput, SamplingParams

SPECULATION = {"method": "ngram", "num_speculative_tokens": 8}
TOKENS = 128

PROSE = """\
The ferry leaves the north pier at a quarter past six, weather permitting, and calls at three \
islands before noon. Passengers with bicycles should board first and stow them behind the \
wheelhouse. Tea is sold on the lower deck, though the urn is switched off in rough water. At the \
second island the boat waits twenty minutes for the post van, which is usually late. Anyone who \
goes ashore there must listen for the horn, because the skipper does not count heads. The return \
trip follows the eastern channel, past the old lighthouse and a colony of grey seals, and reaches \
the harbour shortly before dark. Tickets bought in summer remain valid until the end of October."""

CODE = """\
def summarize(orders, tax_rate):
    totals = {}
    for order in orders:
        if order.cancelled or not order.lines:
            continue
        price = sum(line.quantity * line.unit_price for line in order.lines)
        if order.coupon is not None:
            price -= min(order.coupon.amount, price)
        totals[order.customer] = totals.get(order.customer, 0) + price * (1 + tax_rate)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [(customer.name, round(amount, 2)) for customer, amount in ranked]
"""
RENAMED = (
    "def summarize(sales, tax_rate):\n    totals = {}\n    for sale in sales:\n        if sale"
)

# name: (prompt, temperature, the range in which the copied share of the output must lie)
TASKS = {
    "copying prose": (f"{PROSE}\n\nThe same notice again:\n\nThe ferry leaves", 0, (0.9, 1)),
    "editing code": (f"{CODE}\n# The same, with order renamed to sale:\n{RENAMED}", 0, (0.6, 1)),
    "a new story, sampled": ("Once upon a time, in a town by the sea,", 1, (0, 0.1)),
}


def copied_share(result: RequestOutput, run: int = 4) -> float:
    """Of the output's runs of four tokens, those that have stood in the text before."""
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    runs = [tuple(tokens[i : i + run]) for i in range(len(tokens) - run + 1)]
    new = range(len(result.prompt_token_ids), len(runs))
    return sum(runs[i] in runs[:i] for i in new) / len(new)


def tokens_per_second(
    llm: LLM, prompt: str, params: SamplingParams, expected: list[RequestOutput], _round: int
) -> float:
    results, seconds = timed(llm, prompt, params)
    assert generated(results) == generated(expected), "speculation changed the output"
    return TOKENS / seconds


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=5)
    load = partial(LLM, arguments.model, kv_cache_memory_bytes=KV_BYTES)
    with load() as plain, load(speculative_config=SPECULATION) as drafting:
        for task, (prompt, temperature, (least, most)) in TASKS.items():
            params = SamplingParams(
                temperature=temperature, seed=0, max_tokens=TOKENS, ignore_eos=True
            )
            expected, _ = timed(plain, prompt, params)
            if not least <= (share := copied_share(expected[0])) <= most:
                print(f"Skipped {task}: this model copies {share:.0%} of its output")
                continue
            contenders = {
                name: partial(tokens_per_second, llm, prompt, params, expected)
                for name, llm in (("plain", plain), ("speculating", drafting))
            }
            contenders["speculating"](0)  # to cache the prompt there too
            title = f"Tokens a second, {task} ({share:.0%} copied, equal output)"
            take_turns(title, contenders, arguments.rounds)


if __name__ == "__main__":
    main()
