DIST ?= dist

.PHONY: wheel

# One wheel for this machine's platform, with both programs and the Python API. It needs Go and pip.
wheel:
	python3 -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir $(DIST) .
	@ls $(DIST)/*.whl
