"""Text in and text out: prompts become the engine's requests, and its updates become outputs."""
