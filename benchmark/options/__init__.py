"""Every option, declared once. The command line, `fsbench.run` and a result's `request` derive from these."""
