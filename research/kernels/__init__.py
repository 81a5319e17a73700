"""The arithmetic that may differ by hardware: a plain set of kernels, and faster sets that must equal it."""
