"""Every variant that the launchers choose, compiled for GPUs that need not be here."""

import json
import os

import pytest

from tests.kernels.compiling import ROOT, run_compiled

# The most that one program may have, from the CUDA programming guide.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    arguments = [*map(str, SHARED_BYTES)] + ["--thorough"] * bool(
        os.environ.get("COMPILE_THOROUGHLY")
    )
    lines = run_compiled("installed", tmp_path_factory.mktemp("triton"), "offline", *arguments)
    return [json.loads(line) for line in lines.splitlines()]


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_within_shared_memory(variants, capability):
    sources = "".join(path.read_text() for path in ROOT.glob("serve/kernels/triton/*.py"))
    built = [variant for variant in variants if variant["capability"] == capability]
    # Only kernels that are launched have lengths, on which they must not specialise.
    assert len({variant["kernel"] for variant in built}) == sources.count("do_not_specialize=")
    assert [variant for variant in built if variant["shared"] > SHARED_BYTES[capability]] == []


def test_attention_and_products_use_tensor_cores_in_16_bits(variants):
    wanted = [variant for variant in variants if variant["wants_tensor_cores"]]
    assert {"_attention", "_grouped_product"} <= {variant["kernel"] for variant in wanted}
    assert [variant for variant in wanted if not variant["tensor_cores"]] == []


def test_float32_is_never_cut_to_tf32(variants):
    assert [variant for variant in variants if variant["tf32"]] == []


def test_a_step_at_each_power_of_two_leaves_nothing_to_compile(variants):
    assert [variant for variant in variants if not variant["warmed_up"]] == []
