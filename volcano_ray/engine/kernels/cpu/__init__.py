"""The model's operations as Numba kernels, compiled for the CPU that they run on."""
