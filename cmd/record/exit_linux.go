package main

import (
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// exitAs ends this process as the job ended. A shell stops a loop at Ctrl-C only if its child died
// of the signal, and a scheduler tells a kill from a failure the same way.
func exitAs(status syscall.WaitStatus) {
	if !status.Signaled() {
		os.Exit(status.ExitStatus())
	}
	_ = unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}) // our core would overwrite the job's
	// os/signal cannot restore the kernel's default: Go would answer SIGSEGV with a stack dump.
	var defaultAction [4]uint64
	const maskBytes = 8
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(status.Signal()), uintptr(unsafe.Pointer(&defaultAction)), 0, maskBytes, 0, 0)
	_ = unix.Kill(os.Getpid(), status.Signal())
	time.Sleep(100 * time.Millisecond)
	os.Exit(128 + int(status.Signal())) // a container's first process cannot be killed so
}
