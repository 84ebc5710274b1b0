"""The passes on `ten.attention`. Its lowering is in `fuse/attention/`.

recovery.py        finds it in plain code, with `pattern`, `softmax`, `labels` and `constants`
inlining.py        moves masks, biases and dropout into its score region
decomposition.py   writes it out in plain ops, and its region by `expansion`
"""
