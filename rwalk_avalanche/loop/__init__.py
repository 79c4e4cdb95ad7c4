"""The drivers for any training loop. Nothing here imports Avalanche."""
