"""The three methods, their running statistics, and the life of a task."""
