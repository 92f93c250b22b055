import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from serve.bench import profile
from serve.bench.ceilings import Ceilings, measure_ceilings
from tests.checkpoints import SHAPE, load_oracle, save_model
from tests.models.cases import CASES

LAYERS, HIDDEN = SHAPE["num_hidden_layers"], SHAPE["hidden_size"]
KV_BYTES = 2 * 2 * 12 * 2  # a token's key and value in one layer


@pytest.fixture
def profiles(bench, monkeypatch):
    monkeypatch.setattr(profile, "measure_ceilings", lambda *_: Ceilings(1e11, 1e10))
    return lambda model, flags: bench("profile", model, flags=flags)["profiles"]


def total(result, field, *kernels):
    return sum(row[field] for name, row in result["kernels"].items() if name.startswith(kernels))


def test_flops_agree_with_pytorchs_count_of_the_transformers_model(profiles, tiny, capsys):
    prefill, decode = profiles(tiny, "--batch-size 3 --input-len 40 --num-iters 2")
    for result, shape in [(prefill, (1, 40)), (decode, (3, 1))]:
        with FlopCounterMode(display=False) as counter:
            load_oracle(tiny)(torch.ones(shape, dtype=torch.long), logits_to_keep=1)
        products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
        assert total(result, "flops", "linear", "logits") == pytest.approx(products)
        assert all(row["seconds"] > 0 for row in result["kernels"].values())
        assert 0 < result["seconds_between_kernels"] < result["seconds"]
    assert total(decode, "calls", "attention") == LAYERS
    assert total(prefill, "flops", "attention") == LAYERS * 4 * HIDDEN * sum(range(41))
    assert "between kernels" in capsys.readouterr().out


def test_the_last_layer_only_stores_the_tokens_that_need_no_logits(profiles, tiny):
    prefill, _ = profiles(tiny, "--batch-size 1 --input-len 100 --num-iters 1")
    pairs = (LAYERS - 1) * sum(range(101)) + 100
    assert total(prefill, "flops", "attention") == 4 * HIDDEN * pairs
    rows, inner = (LAYERS - 1) * 100 + 1, SHAPE["intermediate_size"]
    assert total(prefill, "flops", f"linear {inner} >") == 2 * rows * inner * HIDDEN


def test_attention_is_charged_for_its_window_alone(profiles, tmp_path):
    model = save_model(tmp_path / "model", "mistral", sliding_window=8)
    _, decode = profiles(model, "--batch-size 2 --input-len 40 --num-iters 1")
    assert total(decode, "flops", "attention") == LAYERS * 2 * 4 * HIDDEN * 8
    assert total(decode, "bytes", "attention") == LAYERS * 2 * (8 * KV_BYTES + 2 * HIDDEN * 4)


def test_a_scan_is_charged_for_one_state_read_and_one_written(profiles, tmp_path):
    model = CASES["nemotron_h, with latent experts"].save(tmp_path / "model")
    _, decode = profiles(model, "--batch-size 2 --input-len 4 --num-iters 1")
    heads, values, keys = 6, 6 * 13, 3 * 11
    state, activations = 11 * values, 2 * (keys + values) + heads
    assert total(decode, "bytes", "scan") == 2 * 4 * (2 * state + activations)
    assert total(decode, "bytes", "convolve") == 2 * 4 * (2 * 3 + 2) * (2 * keys + values)


@pytest.mark.parametrize(("flags", "bits"), [("", 32), ("--quantization int8", 8.5)])
def test_only_the_chosen_experts_are_charged(profiles, tmp_path, flags, bits):
    shape = {"hidden_size": 96, "intermediate_size": 128, "num_experts_per_tok": 2}
    model = save_model(tmp_path / "model", "mixtral", num_local_experts=8, **shape)
    _, decode = profiles(model, f"--batch-size 1 --input-len 4 --num-iters 1 {flags}")
    weights = LAYERS * 2 * 3 * 96 * 128
    assert total(decode, "flops", "experts") == 2 * weights
    assert total(decode, "bytes", "experts") == pytest.approx(weights * bits / 8, rel=0.03)


def test_latent_attention_reads_one_latent_and_rotary_key_for_each_token(profiles, tmp_path):
    model = CASES["glm4_moe_lite"].save(tmp_path / "model")
    flags = "--batch-size 1 --input-len 40 --num-iters 1 --load-format dummy"
    short, long = (profiles(model, flags.replace("40", n))[1] for n in ("40", "50"))
    more = {
        each: total(long, each, "attention") - total(short, each, "attention")
        for each in ("bytes", "flops")
    }
    assert more == {"bytes": LAYERS * 10 * (38 + 10) * 2, "flops": LAYERS * 10 * 5 * 2 * (48 + 38)}
    assert total(long, "flops", "linear_heads") == LAYERS * 2 * 5 * (14 + 18) * 38


def test_per_layer_embeddings_are_accounted_for_with_dummy_weights(profiles, tmp_path):
    model = CASES["gemma4_text, with per-layer embeddings and shared KV"].save(tmp_path / "model")
    _, decode = profiles(model, "--batch-size 3 --input-len 4 --num-iters 1 --load-format dummy")
    with FlopCounterMode(display=False) as counter:
        load_oracle(model)(torch.ones(3, 1, dtype=torch.long))
    counts = counter.get_flop_counts()["Global"]
    products = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
    assert total(decode, "flops", "linear", "logits") == pytest.approx(products)
    assert all(decode["kernels"][name]["bytes"] for name in ("add", "multiply", "soft_cap"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 9 --max-num-seqs 8", r"9 sequences \(max_num_seqs\), but has 8"),
        ("--input-len 510", "max_model_len"),
        ("--tensor-parallel-size 2", "one device"),
    ],
)
def test_a_profile_that_cannot_run_says_why(profiles, tiny, flags, message):
    with pytest.raises(SystemExit, match=message):
        profiles(tiny, flags)


def test_ceilings_are_in_the_range_of_real_processors():
    ceilings = measure_ceilings(torch.device("cpu"), torch.float32)
    assert 1e8 < ceilings.flops_per_second < 1e14
    assert 1e7 < ceilings.bytes_per_second < 1e13
