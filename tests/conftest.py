from tests.support.network import isolate

# Before anything starts a thread, which would stay outside the namespace.
isolate()
