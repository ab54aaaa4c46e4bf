"""A folder for each method or close family. Its spec.py loads without torch, and its method.py has the code."""
