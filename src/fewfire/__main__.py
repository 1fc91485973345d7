import sys

from fewfire.cli import main

if __name__ == "__main__":
    sys.exit(main())
