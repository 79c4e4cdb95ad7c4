"""A head that is solved from class statistics, which move with the features."""
