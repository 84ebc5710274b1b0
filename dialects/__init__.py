"""The levels of IR: ops, types, verifiers, syntax and diagnostics."""
