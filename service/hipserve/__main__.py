from hipserve.cli import main

main()
