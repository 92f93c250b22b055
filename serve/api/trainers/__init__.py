"""SGLang's API, as trainers use it: generation from token ids, and control of the weights."""
