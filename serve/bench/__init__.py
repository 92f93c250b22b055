"""`lockstep bench`: offline throughput, load on a server, and a profile of the kernels."""
