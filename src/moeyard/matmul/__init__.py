"""Block-scaled matrix products, dense and grouped by expert."""
