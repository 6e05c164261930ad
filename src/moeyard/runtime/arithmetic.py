"""Integer helpers for tiling."""


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
