package cpu

import "golang.org/x/sys/unix"

// preferHugePages spares a large tensor most of its page faults. It is only advice.
func preferHugePages(pages []byte) { _ = unix.Madvise(pages, unix.MADV_HUGEPAGE) }
