"""Masks and weights as text, as HTML and as plots, drawn from spans."""
