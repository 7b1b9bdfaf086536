"""One reader per label format. Each takes a `Listing` and yields an `Annotation` per labeled image."""
