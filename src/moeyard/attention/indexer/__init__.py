"""The indexer of sparse attention: its cache, its scores, and the choice of the best keys."""
