"""Evaluation: average precision, detection errors, image quality, significance tests and the paper's claims."""
