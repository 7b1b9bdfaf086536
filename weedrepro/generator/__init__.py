"""The diffusion model and its IP-Adapter (paper §2.2). Start with `training.train_adapter` and `sampler.inpaint`."""

import os

# The libraries read these variables on import. A job reports its own progress.
os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
