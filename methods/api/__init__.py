"""The one contract between the harness and every method, built in or not."""
