"""CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that a call crosses the end of the last.

A compilation's deep recursions do so all the time. One huge frame gets a chunk twice its size, where all of them fit.
"""


def with_a_large_stack(function, *args):
    return function(*args)


with_a_large_stack.__code__ = with_a_large_stack.__code__.replace(co_stacksize=2**16)
