"""How a safetensors checkpoint says that it is quantized."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Scheme:
    method: str
