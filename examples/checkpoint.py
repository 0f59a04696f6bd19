"""The `halfops` command, with output that is always one file and may replace its input.

Needs `pip install "halfops[checkpoints]"`. See docs/checkpoints.md.
"""

import functools
import sys

from halfops.checkpoint import _command

main = functools.partial(_command.main, as_example=True)

if __name__ == "__main__":
    sys.exit(main())
