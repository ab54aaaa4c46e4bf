"""A reader for each layout on disk. Each gives a `Listing`."""
