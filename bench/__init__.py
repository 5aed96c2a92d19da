"""Every measurement. `python -m bench` checks and times models; the other commands are `python -m bench.NAME`."""
