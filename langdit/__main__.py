from langdit.cli import main

main()
