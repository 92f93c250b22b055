"""Lockstep, an LLM inference server. What is listed here is public, and nothing else is."""

from serve.async_llm import AsyncLLM
from serve.errors import EngineError
from serve.llm import LLM
from serve.lora import LoRARequest
from serve.outputs import (
    CompletionOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringRequestOutput,
)
from serve.pooling_params import PoolingParams
from serve.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
]
