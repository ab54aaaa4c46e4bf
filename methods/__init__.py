"""`Method`, the registry, and a file for each built-in method.

A method's file declares it and names its parts. It imports those parts inside its functions,
so that listing methods and reading stored results never load torch.
"""
