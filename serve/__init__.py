"""Lockstep, an LLM inference server. What is listed here is public, and nothing else is."""

from serve.async_llm import AsyncLLM
from serve.errors import EngineError
from serve.llm import LLM
from serve.lora import LoRARequest
from serve.outputs import CompletionOutput, Logprob, RequestOutput
from serve.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
