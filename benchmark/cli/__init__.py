"""The `fsbench` command, with a module for each group of subcommands."""
