"""What runs a method's networks: the training loop, seeding, and getting pixels and features."""
