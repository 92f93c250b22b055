"""The Protocols of the kernels, and the back ends that implement them."""
