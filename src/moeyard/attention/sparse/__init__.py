"""`sparse_mla`: attention of each token over its own list of cached tokens."""
