"""What adapters cost: 8 of rank 16 on every projection, in a batch of 32, against the base."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from turns import KV_BYTES, parse_arguments, random_prompt, take_turns

from serve import LLM, LoRARequest, SamplingParams
from serve.checkpoints.adapters import ADAPTER_WEIGHTS
from serve.checkpoints.hub import ADAPTER_CONFIG

ADAPTERS, RANK, BATCH = 8, 16, 32
LOADS = {"decoding": (8, 64), "128 tokens in and 64 out": (128, 64)}


def save_adapters(model: str, root: Path) -> list[LoRARequest]:
    """Random ones, in PEFT's format."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        modules = dict(transformers.AutoModelForCausalLM.from_config(config).named_modules())
    requests = []
    for index in range(ADAPTERS):
        tensors = {}
        for name, module in modules.items():
            if isinstance(module, torch.nn.Linear) and name.endswith("_proj"):
                shapes = {"A": (RANK, module.in_features), "B": (module.out_features, RANK)}
                for half, shape in shapes.items():
                    tensors[f"base_model.model.{name}.lora_{half}.weight"] = (
                        torch.randn(shape) / 100
                    )
        (folder := root / str(index)).mkdir()
        save_file(tensors, folder / ADAPTER_WEIGHTS[0])
        settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings))
        requests.append(LoRARequest(folder.name, index + 1, folder))
    return requests


def speed(llm: LLM, requests: list[LoRARequest], load: tuple[int, int], round_: int) -> float:
    prompts = [random_prompt(load[0], (id(requests), round_, i)) for i in range(BATCH)]
    params = SamplingParams(temperature=0, max_tokens=load[1], ignore_eos=True)
    chosen = [requests[i % len(requests)] for i in range(BATCH)] if requests else None
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False, lora_request=chosen)
    return BATCH * load[1] / (time.perf_counter() - start)


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=5)
    start = partial(LLM, arguments.model, kv_cache_memory_bytes=KV_BYTES)
    with tempfile.TemporaryDirectory() as root, start() as base, start(enable_lora=True) as llm:
        requests = save_adapters(arguments.model, Path(root))
        engines = {
            "the base model": (base, []),
            "enable_lora, with no adapter": (llm, []),
            "1 adapter": (llm, requests[:1]),
            f"{ADAPTERS} adapters": (llm, requests),
        }
        for engine in engines.values():  # loads the adapters, and captures the steps
            speed(*engine, (8, 4), -1)
        for title, load in LOADS.items():
            contenders = {name: partial(speed, *engine, load) for name, engine in engines.items()}
            take_turns(f"Output tokens a second, {title}", contenders, arguments.rounds)


if __name__ == "__main__":
    main()
