//go:build !linux

package main

import (
	"os"
	"syscall"
)

func exitAs(status syscall.WaitStatus) { os.Exit(status.ExitStatus()) }
