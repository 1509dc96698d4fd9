"""Where a long search says how it is going, for a terminal to show."""

import logging

SEARCH_LOG = logging.getLogger("opgap.searches")
SEARCH_LOG.setLevel(logging.INFO)
SEARCH_LOG.propagate = False
