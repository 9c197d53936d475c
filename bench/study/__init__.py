"""Trains one deep, narrow language model under every residual design: `python -m bench.study`."""
