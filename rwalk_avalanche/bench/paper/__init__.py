"""The data, models, settings and protocol of ``rwalk-bench``."""
