"""One Protocol of kernels, and the back ends that implement it."""
