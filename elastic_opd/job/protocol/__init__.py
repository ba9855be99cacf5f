"""How workers run a call together and agree that it is done. No I/O, no clocks, no tensors.

Every worker has a `Participant`, which outlives generations. The first worker of a generation also
has a `Leader`, which knows only what the participants tell it and so may be lost at any moment.
"""
