"""The catalogue, layout readers, image decoding, class splits and the episode sampler."""
