"""The regularisers, in torch alone. Nothing here imports Avalanche."""
