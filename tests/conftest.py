import os

from tests.support.network import isolate

# The models are tiny, and OpenMP's idle threads spin on cores that other test processes need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Before anything starts a thread, which would stay outside the namespace.
isolate()
