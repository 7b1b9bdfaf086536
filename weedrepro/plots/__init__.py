"""Plotting functions, which take tables or images and return a `Plot`.

They import seaborn inside the function body, because that import takes a second.
"""
