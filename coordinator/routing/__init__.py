"""Which worker gets a request. No I/O, so the coordinator and the simulator drive the same code.

`router` admits a request (`ipc.admission`), asks its pool's policy for a worker and enters the choice in the
`ledger`. `feedback` learns from finished requests. `explain` and `metrics` only report.
"""
