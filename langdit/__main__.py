"""`python -m langdit`, which is the same as the `langdit` command."""

from langdit.cli import main

main()
