from immo.cli import main

main()
