"""Slotwise beside its peers. `make bench` runs these; docs/performance.md gives the method."""
