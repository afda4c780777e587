package cuda

import (
	"fmt"

	"golang.org/x/sys/windows"
)

const driverName = "nvcuda.dll"

func libraryName(stem string, version int) string { return fmt.Sprintf("%s64_%d.dll", stem, version) }

func openLibrary(name string) (uintptr, error) {
	library, err := windows.LoadLibrary(name)
	return uintptr(library), err
}

func findSymbol(library uintptr, name string) (uintptr, error) {
	return windows.GetProcAddress(windows.Handle(library), name)
}

func cString(text *byte) string { return windows.BytePtrToString(text) }
