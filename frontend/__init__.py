"""From Python to IR. Imports point down this list.

api                                  the public names
array/                               the array functions
transforms/                          `jit`, `grad`, `scan` and the other transformations
driver, inlining                     from a module to an `Executable`, and back into a trace
eager, tracing, tensor, dtypes,      the tracing core
tree, locations
"""
