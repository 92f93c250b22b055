"""The scheduler, the KV block manager and the step loop. They know no tensors and no text."""
