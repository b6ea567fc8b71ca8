"""The kernels of the row operations, in JAX and in C++."""
