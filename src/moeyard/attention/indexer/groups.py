"""How the scores kernels cut a call's tokens into groups, each of which shares one pass over its keys.

A group is up to `size` neighbouring tokens of one request. Groups are numbered without reading the device:

    equal requests   request * ceil(queries / size) + the group's number in its request
    with qo_indptr   request + the group's first token // size

The second rises with the request, so a kernel finds the request by bisection. Some numbers have no group.
"""

from moeyard.attention.indexer.arguments import ScoreArguments, Window
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two

_LEAST_HEADS = 16
_MOST_TOKENS = 8


def padded_heads(call: ScoreArguments) -> int:
    return max(next_power_of_two(call.heads), _LEAST_HEADS)


def group_size(call: ScoreArguments, most_columns: int) -> int:
    """A product has a column for each head of each token in the group."""
    return min(next_power_of_two(max(call.max_queries, 1)), most_columns // padded_heads(call), _MOST_TOKENS)


def group_numbers(call: ScoreArguments, window: Window, size: int) -> range:
    """They cover every group that has a token in the window."""
    first, last = window.first_token, window.end_token - 1
    if call.qo_indptr is not None:
        return range(max(first - size + 1, 0) // size, last // size + call.batch)

    def number(token: int) -> int:
        request, query = divmod(token, call.max_queries)
        return request * ceil_div(call.max_queries, size) + query // size

    return range(number(first), number(last) + 1)
