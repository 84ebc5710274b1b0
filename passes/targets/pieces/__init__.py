"""The `pieces` strategy for `kern.foreach`: a multi-tensor apply, one launch over many tensors.

strategy.py   its fields, and how they are chosen and checked
work.py       the table that assigns pieces to tasks
lowering.py   from a task to its pieces, and the passes over each
launch.py     all the members of one `kern.foreach` together

`cpu/pieces.py` and `cuda/pieces.py` add the sizes, and the loop along a piece.
"""
