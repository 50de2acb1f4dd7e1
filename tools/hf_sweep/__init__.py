"""Hold every text architecture in transformers to its eager attention: `python -m tools.hf_sweep`."""
