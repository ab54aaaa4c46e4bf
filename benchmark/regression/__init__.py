"""`fsbench check`: holding today's results against a committed baseline."""
