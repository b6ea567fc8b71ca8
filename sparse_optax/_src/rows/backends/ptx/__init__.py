"""The back end for NVIDIA GPUs: generated kernels, which XLA launches."""
