from mfjax.cli.app import main

main()
