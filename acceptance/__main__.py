from acceptance.cli.main import main

main()
