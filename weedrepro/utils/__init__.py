"""General-purpose helpers: files, downloads, devices, optimizers, progress and seeds."""
