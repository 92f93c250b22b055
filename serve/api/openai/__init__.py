"""The codec of OpenAI's completions and chat, with vLLM's extra fields and routes."""
