"""The C++ kernels for the CPU, and the calls that reach them."""
