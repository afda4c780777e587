//go:build unix

package cuda

import (
	"fmt"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

const driverName = "libcuda.so.1"

func libraryName(stem string, version int) string { return fmt.Sprintf("lib%s.so.%d", stem, version) }

func openLibrary(name string) (uintptr, error) { return purego.Dlopen(name, purego.RTLD_NOW) }

func findSymbol(library uintptr, name string) (uintptr, error) { return purego.Dlsym(library, name) }

func cString(text *byte) string { return unix.BytePtrToString(text) }
