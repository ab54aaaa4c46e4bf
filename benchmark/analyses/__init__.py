"""The work of `fsbench analyse`, `data inspect`, `data leakage` and most of `plot`."""
