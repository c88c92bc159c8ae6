"""One module a suite. Each has `cases(settings)`, which lists its cases without running them."""
