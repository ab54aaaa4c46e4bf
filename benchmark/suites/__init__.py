"""The results tables of both papers, as data in `papers/`, and the means to fill them."""
