"""For every Python that the tests start. A fifth of a short export is the search for garbage."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
