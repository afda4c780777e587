.PHONY: test-cases

# `make test` leaves out the repaired programs and fixtures/cases, which take some minutes.
# For another PyTorch: make test-cases PYTHON=$(scripts/python-env 2.10.0)
test-cases: build
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 2 -m slow tests/test_explain.py
