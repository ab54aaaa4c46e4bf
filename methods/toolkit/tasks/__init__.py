"""Task makers: where training episodes come from. They draw from the generator that the loop seeds."""
