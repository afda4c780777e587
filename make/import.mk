.PHONY: bench-import

# The whole of `attribute` on a snapshot of a million events, beside pickle.load alone.
bench-import: build
	python3 bench/import/main.py $(BENCH_IMPORT_FLAGS)
