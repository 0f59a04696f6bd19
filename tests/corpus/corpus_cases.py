"""All the cases, in the order of their lines."""

import corpus_command
import corpus_functions
import corpus_numpy


def every_case():
    """Those of each function whose name ends in _cases."""
    return [
        case
        for module in (corpus_numpy, corpus_functions, corpus_command)
        for name, cases in list(vars(module).items())
        if name.endswith("_cases")
        for case in cases()
    ]
