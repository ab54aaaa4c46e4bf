"""The experiments that a method passes before its score is believed, or served again."""
