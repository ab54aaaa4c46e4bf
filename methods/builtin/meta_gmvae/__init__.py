"""Meta-GMVAE."""
