"""Random LoRA adapters saved by PEFT, and PEFT as their oracle."""

import warnings

import peft
import torch

from serve import LoRARequest
from tests.checkpoints import load_oracle

VOCABULARY = ["embed_tokens", "lm_head"]
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def save_adapter(base, folder, seed=0, size=0.15, **config):
    """PEFT starts each product at 0, so both of its matrices are drawn here."""
    config = {"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | config
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # of tied and of saved embeddings
        model = peft.get_peft_model(load_oracle(base), peft.LoraConfig(**config))
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                is_down = ".lora_A" in name
                parameter.data.normal_(0, parameter.shape[-1] ** -0.5 if is_down else size)
        model.save_pretrained(folder)
    return LoRARequest(folder.name, seed + 1, folder)


def adapted_oracle(base, request):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(load_oracle(base), request.lora_path)
