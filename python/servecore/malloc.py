"""Tuning of the C library's allocator."""

_LARGEST_HEAP_BLOCK = 31 << 20  # glibc always maps blocks of 32 MiB and more on their own


def keep_freed_memory(size: int = _LARGEST_HEAP_BLOCK) -> None:
    """Make glibc keep about twice `size` of freed memory, so that reusing it faults no pages in.

    glibc returns free memory to the kernel once it has twice the largest block that was ever
    freed. The block that is allocated here is never touched, so it costs nothing.
    """
    bytes(min(size, _LARGEST_HEAP_BLOCK))
