from slime.cli import main

main()
