"""`python -m tilesieve` is the `tilesieve` command."""

from tilesieve.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
