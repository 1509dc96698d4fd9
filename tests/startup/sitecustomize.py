"""For every Python that the tests start. A tenth of a short export is the search for garbage."""

import gc

gc.set_threshold(200_000)
