"""The artifact store, fingerprints, job executors, run records and the notebook runner. Knows nothing of weeds."""
