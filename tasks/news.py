"""Where long searches say how they are going, for a terminal to show."""

import logging

NEWS = logging.getLogger("opgap.news")
NEWS.setLevel(logging.INFO)
NEWS.propagate = False
