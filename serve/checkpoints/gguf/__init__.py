"""GGUF, llama.cpp's format: a model's config, tokenizer and quantized weights in one file."""
