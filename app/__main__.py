"""The entry point of `python -m sendbook`, for when the `sendbook` script is not on PATH."""

from sendbook.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
