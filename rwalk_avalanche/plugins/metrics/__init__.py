"""The measures as Avalanche metrics, with their references and their logger."""
