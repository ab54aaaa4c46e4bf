"""The CNAP-CMF paper's analyses. Each gives a `Grid` or a figure."""
