"""Training runs into a folder of results, for ``compare`` and ``rwalk-bench``."""
