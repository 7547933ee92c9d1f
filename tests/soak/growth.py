"""Decides from a process's samples whether it leaks. No I/O.

The samples are split into quarters. The first is the warm-up, in which bounded caches fill. A leak raises the floor
of the memory from each later quarter to the next, which a single step of the allocator does not.
"""

STEADY_KB = 256  # from each quarter to the next
SUDDEN_KB = 4096  # in all, however it came


def quarters(samples):
    """The three after the warm-up."""
    return [samples[len(samples) * part // 4 : len(samples) * (part + 1) // 4] for part in (1, 2, 3)]


def memory_levels(kilobytes):
    """Each quarter's lowest tenth, since the allocator holds on to freed pages for much of the time."""
    return [sorted(quarter)[len(quarter) // 10] for quarter in quarters(kilobytes)]


def memory_leak(kilobytes):
    """A description of the leak, or None."""
    first, second, third = memory_levels(kilobytes)
    if min(second - first, third - second) > STEADY_KB or third - first > SUDDEN_KB:
        return f"memory grew from {first} KB over {second} KB to {third} KB"
    return None


def descriptor_ranges(counts):
    return [[min(quarter), max(quarter)] for quarter in quarters(counts)]


def descriptor_leak(counts):
    """Pooled connections come and go, so a leak is a count that no longer falls back into its earlier range."""
    (_, highest), _, (lowest, _) = descriptor_ranges(counts)
    if lowest > highest:
        return f"descriptors grew from at most {highest} to at least {lowest}"
    return None
