from opgap.cli.main import main

main()
