"""Where steps are run: the executor, its sampler, and the process that hosts them."""
