"""From stored results to cells, intervals and paired differences."""
