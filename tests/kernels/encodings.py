"""A random matrix in each encoding that a file can bring."""

from dataclasses import dataclass, replace

import torch

from serve.kernels.quantization import Quantized

ROW = 1 << 20  # a block that holds any row


@dataclass(frozen=True)
class Encoding:
    bits: int
    block: int = 32
    group: int = 32
    values: str = "integers"
    scales: torch.dtype = torch.float16
    mins: bool = False
    steps: range | None = None
    min_steps: range | None = None
    gains: bool = False
    reordered: bool = False

    def random(self, outputs, inputs, extreme=False):
        """Its products are about 1 in size. `extreme` codes are the greatest and the least."""

        def integers(choices, size):
            shape = outputs, -(-inputs // size)
            return choices and torch.randint(choices.start, choices.stop, shape, dtype=torch.int8)

        def floats():
            return 1 + torch.rand(outputs, -(-inputs // self.block))

        block = inputs if self.block == ROW else self.block
        weight = Quantized(
            codes=torch.zeros(outputs, inputs, dtype=torch.int8),
            scales=floats(),
            bits=self.bits,
            values=self.values,
            block=block,
            mins=floats() * 2 ** (self.bits - 1) if self.mins else None,
            group=block if self.min_steps and not self.mins else self.group,
            steps=integers(self.steps, self.group),
            min_steps=integers(self.min_steps, self.group if self.mins else block),
            gains=1 + torch.rand(outputs) if self.gains else None,
            order=torch.randperm(inputs).int() if self.reordered else None,
        )
        lowest = -(2 ** (self.bits - 1)) * weight.signed
        codes = integers(range(lowest, lowest + 2**self.bits), 1)
        if extreme:
            codes[0::2], codes[1::2] = lowest, lowest + 2**self.bits - 1
        if self.values == "e4m3":
            codes[codes & 127 == 127] -= 1  # NaN
        weight = replace(weight, codes=codes)
        size = weight.dequantize().norm() / outputs**0.5
        mins = (weight.mins / size).half() if self.mins else None
        return replace(weight, scales=(weight.scales / size).to(self.scales), mins=mins)


_NIBBLE, _SIX_BITS, _BYTE = range(16), range(64), range(-128, 128)
ENCODINGS = {
    "q4_0": Encoding(4),
    "q4_1": Encoding(4, mins=True),
    "q5_0": Encoding(5),
    "q5_1": Encoding(5, mins=True),
    "q8_0": Encoding(8),
    "q2_k": Encoding(2, 256, 16, mins=True, steps=_NIBBLE, min_steps=_NIBBLE),
    "q3_k": Encoding(3, 256, 16, steps=range(-32, 32)),
    "q4_k": Encoding(4, 256, mins=True, steps=_SIX_BITS, min_steps=_SIX_BITS),
    "q5_k": Encoding(5, 256, mins=True, steps=_SIX_BITS, min_steps=_SIX_BITS),
    "q6_k": Encoding(6, 256, 16, steps=_BYTE),
    "iq4_nl": Encoding(4, values="iq4"),
    "iq4_xs": Encoding(4, 256, values="iq4", steps=range(-32, 32)),
    "mxfp4": Encoding(4, values="e2m1", scales=torch.bfloat16),
    "nvfp4": Encoding(4, 16, 16, values="e2m1", gains=True),
    "gptq": Encoding(4, 128),
    "gptq-act-order": Encoding(4, 64, min_steps=_NIBBLE, reordered=True),
    "gptq-2": Encoding(2, 64, min_steps=range(4)),
    "gptq-3": Encoding(3, 128, reordered=True),
    "gptq-8": Encoding(8, 128, min_steps=_BYTE),
    "awq": Encoding(4, 128, scales=torch.bfloat16, min_steps=_NIBBLE),
    "w4a16": Encoding(4, 128, scales=torch.bfloat16),
    "w4a16-float32": Encoding(4, 64, scales=torch.float32),
    "w8a8": Encoding(8, ROW, scales=torch.float32),
    "fp8-rows": Encoding(8, ROW, values="e4m3", scales=torch.float32),
    "fp8-blocks": Encoding(8, 128, values="e4m3", scales=torch.float32),
}
