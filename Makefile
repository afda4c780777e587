# Targets of one subject live together in make/*.mk.
.DEFAULT_GOAL := build

# go-nvml's bindings call functions that its own header deprecates.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

# The Python that has PyTorch. It is installed, outside the checkout, when first needed.
PYTHON ?= $(shell scripts/python-env)

.PHONY: build
build:
	go build -o bin/record ./cmd/record
	CGO_ENABLED=0 go build -o bin/analyze ./cmd/analyze

-include make/*.mk
