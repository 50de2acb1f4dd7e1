"""Hold each text architecture to its eager attention: `python -m tools.hf_sweep`."""
