"""The codec of OpenAI's Responses API, and the store of its responses."""
