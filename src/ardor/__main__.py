"""`python -m ardor`."""

from ardor.cli.main import main

if __name__ == "__main__":
    main()
