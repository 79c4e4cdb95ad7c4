"""Every use of Avalanche's private parts and of the order of its callbacks."""
