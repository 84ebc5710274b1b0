"""Printers from `simd` to C and from `simt` to CUDA C++, and the headers that their text needs."""
