import sys

from halfops.checkpoint._command import main

if __name__ == "__main__":
    sys.exit(main())
