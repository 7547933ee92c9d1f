"""`python -m fleet.generator FD`, as the supervisor starts it."""

import os

# The libraries read these on import. Their idle threads would spin on cores that the other processes need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

from fleet.generator.process import main

main()
