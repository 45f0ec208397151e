from branchwise.cli.main import main

main()
