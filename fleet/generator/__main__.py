"""`python -m fleet.generator FD`, as the supervisor starts it."""

import os

# Sampling needs no BLAS, whose idle threads would take cores from the other generators. It reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from fleet.generator.process import main

main()
