"""The decoder's operations in Triton, and CUDA graphs."""
