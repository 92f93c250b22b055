import pytest


def test_throughput_counts_every_turn_and_its_cached_tokens(bench, tiny):
    flags = "--num-prompts 3 --input-len 30 --output-len 5 --num-turns 2"
    result = bench("throughput", tiny, flags=flags)
    assert (result["completed"], result["total_output_tokens"]) == (6, 30)
    assert result["total_input_tokens"] == 3 * (30 + 65)
    assert result["total_cached_tokens"] == 3 * 32  # the whole blocks of the first turn
    assert result["output_throughput"] == pytest.approx(30 / result["duration"])


def test_work_beyond_the_context_is_refused_not_cut_short(bench, tiny):
    with pytest.raises(SystemExit, match=r"520 tokens.*512"):
        bench("throughput", tiny, flags="--input-len 500 --output-len 20")
