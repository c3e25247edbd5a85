"""The matrix product, its weight formats, top k and vector functions, for kernels and compiled models alike."""
