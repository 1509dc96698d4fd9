"""One adapter per backend. Nothing else knows how a backend works."""
