import pytest
import torch

from serve.kernels.quantization import GROUP_SIZE, quantize


def random_weight(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize(("bits", "lowest", "highest"), [(8, -127, 127), (4, -8, 7)])
def test_the_error_is_no_more_than_that_of_an_even_grid_over_each_group(bits, lowest, highest):
    weight = random_weight(64, 8 * GROUP_SIZE) * 2.0 ** torch.arange(-8, 0).repeat_interleave(32)
    quantized = quantize(weight, bits)
    assert (quantized.codes.min(), quantized.codes.max()) == (lowest, highest)
    steps = weight.view(-1, GROUP_SIZE).abs().amax(dim=1, keepdim=True) / highest
    errors = (quantized.dequantize() - weight).view(-1, GROUP_SIZE) / steps
    assert errors.square().mean() < 1 / 12


@pytest.mark.parametrize("bits", [8, 4])
def test_a_shard_of_whole_groups_is_quantized_as_it_is_in_the_whole(bits):
    weight = random_weight(3000, 107)
    whole = quantize(weight, bits).dequantize()
    assert torch.equal(quantize(weight[1001:, 64:], bits).dequantize(), whole[1001:, 64:])


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zero_and_a_damaged_weight_stays_visible(bits):
    weight = torch.zeros(3, 40)
    weight[1], weight[2, 35] = 1e-30, torch.nan
    restored = quantize(weight, bits).dequantize()
    assert not restored[:2].any()
    assert restored[2, 35].isnan()
