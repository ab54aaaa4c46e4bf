from fsbench.cli.main import main

main()
