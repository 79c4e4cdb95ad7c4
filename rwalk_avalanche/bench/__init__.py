"""``rwalk-bench``. The command line is public; these modules are not."""
