import sys

from profile_generation.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
