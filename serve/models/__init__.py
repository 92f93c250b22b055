"""From a checkpoint to a `ModelSpec`, and from that to the one decoder that runs every family."""
