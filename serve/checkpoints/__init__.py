"""Finding a model's files, and reading tensors from them. Nothing here knows what a layer is."""
