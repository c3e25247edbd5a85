"""The matrix product, its weight formats, top k, and vector functions, for the recurrent layers and the compiler alike."""
