"""`python -m fleet.generator FD`, as the supervisor starts it."""

import os

# Stop the numeric libraries' idle threads from spinning on cores that other processes need. This must come before
# the libraries are imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

from fleet.generator.process import main

if __name__ == "__main__":
    main()
