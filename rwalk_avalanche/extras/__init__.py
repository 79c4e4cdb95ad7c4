"""An optimizer and augmentations, which no other part needs."""
