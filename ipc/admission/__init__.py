"""Whether a request runs now, waits or is refused. No I/O, and the time is passed in.

The coordinator applies these rules to the whole fleet. A frontend that routes alone applies them to what the
other frontends leave.
"""
