"""The transformations: functions such as `jit`, `grad` and `scan`, which trace a function."""
