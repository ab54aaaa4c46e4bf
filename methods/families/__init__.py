"""The settings and behaviour that several methods share. Like the methods' own files, these load without torch."""
