"""All that belongs to the two papers: their tables, their analyses, and stripped models."""
