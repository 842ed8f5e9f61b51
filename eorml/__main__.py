from eorml.cli import main

main()
