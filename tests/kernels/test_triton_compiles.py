"""Every variant that the launchers choose, compiled for GPUs that need not be here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The most that one program may have, from the CUDA programming guide.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    pytest.importorskip("triton")
    cache = str(tmp_path_factory.mktemp("triton"))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache}
    environment["PYTHONWARNINGS"] = "error::UserWarning"  # a user would see them at start-up
    command = [sys.executable, "-m", "tests.kernels.offline", *map(str, SHARED_BYTES)]
    command += ["--thorough"] if os.environ.get("COMPILE_THOROUGHLY") else []
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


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


def test_the_smallest_and_the_largest_step_leave_nothing_to_compile(variants):
    assert [variant for variant in variants if not variant["warmed_up"]] == []
