from eorml.cli.commands import main

main()
