"""Passes and analyses for `ten.attention`. Its nests are in `fuse` and `nests`."""
