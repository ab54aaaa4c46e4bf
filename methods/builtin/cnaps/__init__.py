"""CNAPs and CNAP-CMF."""
