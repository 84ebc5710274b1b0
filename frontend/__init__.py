"""Tracing, the array functions, the transformations and the compile driver."""
