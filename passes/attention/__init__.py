"""The passes that recover `ten.attention` and write it out. Its nests are in `fuse` and `nests`."""
