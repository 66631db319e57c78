"""The build graph, runner set-up, command line and report."""
