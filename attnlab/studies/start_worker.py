"""Starts a study's worker. Its arguments are the cores that it may use, or none for all cores."""

import importlib
import os
import sys

from attnlab.runtime.process import set_up_process

if __name__ == "__main__":
    # JAX reads the number of cores and the cache's folder when it is imported, so it comes last.
    if cores := sys.argv[1:]:
        os.sched_setaffinity(0, map(int, cores))
    set_up_process()
    sys.exit(importlib.import_module("attnlab.studies.worker").main())
