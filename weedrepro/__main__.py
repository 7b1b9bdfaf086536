"""The entry point of `python -m weedrepro`."""

from weedrepro.cli import main

if __name__ == "__main__":
    main()
