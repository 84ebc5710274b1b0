"""The target `cuda-sim`: CUDA source built for the host, on a simulated GPU that checks it."""
