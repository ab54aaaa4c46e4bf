"""The files that fsbench stores. Each passes through `upgrade` as it is read. docs/formats.md describes them."""
