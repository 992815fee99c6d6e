"""`--verify` and `--fix` run the script again, each time in a child process."""
