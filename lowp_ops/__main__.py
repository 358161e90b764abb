import sys

from lowp_ops._cli import main

if __name__ == "__main__":
    sys.exit(main())
