"""The integer arithmetic of cutting work into vectors, tiles and blocks."""


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` cover `count`."""
    return -(-count // size)


def round_up(count: int, unit: int) -> int:
    """The least multiple of `unit` that is at least `count`."""
    return ceil_div(count, unit) * unit


def power_at_least(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
