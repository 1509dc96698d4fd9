"""The backends that come with opgap. Each is a plug-in, which nothing else knows by name."""
