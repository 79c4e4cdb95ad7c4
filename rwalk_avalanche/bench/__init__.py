"""``compare``, and ``rwalk-bench`` on the same engine. These modules are not public."""
