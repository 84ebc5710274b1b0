"""Runs compiled programs: arrays, devices, executables, the compile cache and collectives."""
