"""The machine code for sm_90 of the variants that the launchers choose, on two Tritons."""

import json
import os

import pytest

from tests.kernels import machine_code
from tests.kernels.compiling import run_compiled


# The oldest Triton is the one that has had hazards.
@pytest.fixture(scope="module", params=["3.6", pytest.param("installed", marks=pytest.mark.large)])
def variants(request, tmp_path_factory):
    flags = ["--machine-code"] + ["--thorough"] * bool(os.environ.get("COMPILE_THOROUGHLY"))
    lines = run_compiled(request.param, tmp_path_factory.mktemp("triton"), "offline", "90", *flags)
    found = [json.loads(line) for line in lines.splitlines()]
    assert {each["kernel"] for each in found} == {"_attention", "_product", "_grouped_product"}
    assert all(each["loops"] for each in found)
    return found


def test_no_register_is_overwritten_while_a_wgmma_reads_it(variants):
    assert [each for each in variants if each["hazards"]] == []


def test_no_inner_loop_spills(variants):
    assert [each for each in variants if each["spills"]] == []


def test_inner_loops_keep_the_next_tile_in_flight(variants):
    assert [each for each in variants if each["aligned"] and not each["prefetches"]] == []


def test_weights_are_converted_without_integer_to_float_instructions(variants):
    products = [each for each in variants if each["kernel"] != "_attention"]
    assert [each for each in products if each["integer_conversions"]] == []


def test_converted_weights_do_not_pass_through_shared_memory(variants):
    products = [each for each in variants if each["kernel"] != "_attention" and each["aligned"]]
    assert [each for each in products if each["shared_stores"]] == []


def loop(*lines):
    lines = *lines, "@P0 BRA 0x0"
    return machine_code.parse("\n".join(f"/*{16 * i:04x}*/ {x} ;" for i, x in enumerate(lines)))


@pytest.mark.parametrize(("pending", "hazards"), [(0, 0), (1, 1)])
def test_the_scan_finds_a_write_in_the_turn_after_an_unfinished_wgmma(pending, hazards):
    code = loop(
        "F2FP.BF16.F32.PACK_AB R9, R2, R3",
        "FMUL R12, R2, R3",
        "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, 0x{pending}",
    )
    assert machine_code.hazards(code) == hazards


@pytest.mark.parametrize(("pending", "prefetches"), [(0, False), (1, False), (2, True)])
def test_the_scan_tells_a_prefetch_from_a_copy_that_is_awaited_at_once(pending, prefetches):
    code = loop(f"DEPBAR.LE SB0, 0x{pending}", "LDGDEPBAR", "LDGDEPBAR")
    assert machine_code.prefetches(code) == prefetches
