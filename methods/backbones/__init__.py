"""The sources of frozen extractors. Each finds its weights without torch, and imports it only to load them."""
