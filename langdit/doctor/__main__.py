"""Runs the checks, as `python -m langdit.doctor`."""

from langdit.doctor import main

if __name__ == "__main__":
    main()
