from schedd.cli.main import main

main()
