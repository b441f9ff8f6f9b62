"""`python -m recordable`."""

from recordable.cli import main

if __name__ == "__main__":
    main()
