"""What methods share. Any method may import it, though only `fsbench.__all__` is promised to stay."""
