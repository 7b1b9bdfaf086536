"""Procedural images of invented plant species, rendered from a seed.

`field` is the demo's data set, which the `flat` renderer produces. The starter weights are trained on a far wider
distribution, which contains no real image: the plants of `textured`, composed into images by `scenes`.
"""
