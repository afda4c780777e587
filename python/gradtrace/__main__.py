"""`python -m gradtrace`, which is the `gradtrace` command."""

from ._command import main

raise SystemExit(main())
