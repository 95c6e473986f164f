"""`python -m langgraph_evidence` is the `langgraph-evidence` command."""

import sys

from langgraph_evidence.cli import main

if __name__ == "__main__":
    sys.exit(main())
