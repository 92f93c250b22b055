"""Embeddings in OpenAI's shapes, and scores and reranking in vLLM's."""
