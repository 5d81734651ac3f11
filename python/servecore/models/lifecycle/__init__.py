"""Which versions are served: their states, swaps and draining."""
