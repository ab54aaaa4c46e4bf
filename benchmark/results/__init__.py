"""Result files, and the table rows that they add up to."""
