"""Expert-parallel dispatch and combine."""
