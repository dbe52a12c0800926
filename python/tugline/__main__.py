"""`python -m tugline`, as in `torchrun -m tugline run job.toml`."""

from tugline._cli.commands import main

main()
