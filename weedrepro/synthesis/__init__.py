"""Image synthesis on NumPy arrays: site planning, class balance, blending, matting, pasting and labeling."""
