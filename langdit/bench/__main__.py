"""Runs the benchmark, as `python -m langdit.bench`."""

from langdit.bench import main

if __name__ == "__main__":
    main()
